"""Random draws in a user's code: a function of seed, epoch and sample, whichever process makes them."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from rondel.data.members import members


class _Generator(NamedTuple):
    seed: Callable[[int], Any]
    draw: Callable[[], Any]
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def _adapt(source: Any) -> _Generator | None:
    kind = type(source)
    if source is random or kind is random.Random:
        return _Generator(source.seed, source.random, source.getstate, source.setstate)
    if source is np.random or kind is np.random.RandomState:
        return _Generator(
            source.seed, source.random, partial(source.get_state, legacy=False), source.set_state
        )
    if kind is torch.Generator and source.device.type == "cpu":
        draw = partial(torch.randint, 1 << 62, (), generator=source, device="cpu")
        return _Generator(source.manual_seed, lambda: draw().item(), source.get_state, source.set_state)
    if kind is np.random.Generator:
        bits = source.bit_generator
        put = partial(setattr, bits, "state")
        return _Generator(lambda seed: put(type(bits)(seed).state), source.random, lambda: bits.state, put)
    return None


class Draws:
    """Seeds the global generators of Python, NumPy and torch, and those that the dataset holds.

    Seeding them all takes longer than reading a small sample. So a generator is seeded for each sample only
    once it has been seen in use, and the samples that revealed it are read again.
    """

    def __init__(self, owner: Any) -> None:
        held = (value for _, _, value in members(owner))
        sources = {id(each): each for each in (random, np.random, torch.default_generator, *held)}
        # Each gets its own salt: NumPy and torch share an algorithm, and would draw the same bits.
        generators = enumerate(filter(None, map(_adapt, sources.values())))
        self._all = {number * 0x85EBCA6B & 0xFFFFFFFF: generator for number, generator in generators}
        self._used: dict[int, _Generator] = {}
        self._idle: dict[int, Any] = {}  # salt -> the first draw after seeding with it
        self._probed = False
        with self.set_aside():
            self.seed(0)
            self._idle = {salt: generator.draw() for salt, generator in self._all.items()}

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Leave the generators as they were, so that the model's own draws do not depend on the loader."""
        states = [(generator, generator.get()) for generator in self._all.values()]
        try:
            yield
        finally:
            for generator, state in states:
                generator.set(state)

    def seed(self, seed: int) -> None:
        for salt, generator in self._all.items():
            generator.seed(seed ^ salt)

    def map(
        self, finish: Callable[[Any], Any], read: Callable[[int], Iterable[Any]], seeds: list[int]
    ) -> list[Any]:
        """Apply `finish` to each item under its own 32-bit seed. `read(n)` gives the first n items afresh."""
        if not self._probed:  # most generators show at the first sample, and one is cheap to read again
            self._probed = True
            self.map(finish, read, seeds[:1])
        while True:
            for salt in self._idle:
                self._all[salt].seed(salt)
            items = []
            for item, seed in zip(read(len(seeds)), seeds, strict=True):
                for salt, generator in self._used.items():
                    generator.seed(seed ^ salt)
                items.append(finish(item))
            woken = [salt for salt, first in self._idle.items() if self._all[salt].draw() != first]
            if not woken:
                return items
            for salt in woken:
                del self._idle[salt]
                self._used[salt] = self._all[salt]
