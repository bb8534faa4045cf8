"""Random draws in a user's code: a function of seed, epoch and sample, whichever process makes them."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from rondel.data.generators import members

Read = Callable[[np.ndarray], Iterable[Any]]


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
    """Seeds the global generators of Python, NumPy and torch, and those that the dataset holds or names.

    Seeding them all takes longer than reading a small sample. So a generator is seeded for each sample only
    once it has been seen in use. If that happens late, the batch that revealed it is read again.
    """

    def __init__(self, owner: Any) -> None:
        held = members(owner, through_code=True)
        sources = {id(each): each for each in (random, np.random, torch.default_generator, *held)}
        # Each gets its own salt: NumPy and torch share an algorithm, and would draw the same bits.
        generators = enumerate(filter(None, map(_adapt, sources.values())))
        self._all = {number * 0x85EBCA6B & 0xFFFFFFFF: generator for number, generator in generators}
        self._used: dict[int, _Generator] = {}
        self._probed = False
        with self.set_aside():
            self._idle = self._first_draws(0)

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
        self, finish: Callable[[Any], Any], read: Read, indices: np.ndarray, seeds: list[int]
    ) -> list[Any]:
        """Apply `finish` to each item of `read(indices)`, under the item's own 32-bit seed."""
        if not self._probed:  # most generators show at the very first sample, which has them all seeded
            self._probed = True
            untouched = self._first_draws(seeds[0])
            self.seed(seeds[0])
            first = [finish(item) for item in read(indices[:1])]
            self._wake(untouched)
            return first + (self.map(finish, read, indices[1:], seeds[1:]) if seeds[1:] else [])
        while True:
            for salt in self._idle:
                self._all[salt].seed(salt)
            items = []
            for item, seed in zip(read(indices), seeds, strict=True):
                for salt, generator in self._used.items():
                    generator.seed(seed ^ salt)
                items.append(finish(item))
            if not self._wake(self._idle):
                return items

    def _first_draws(self, seed: int) -> dict[int, Any]:
        self.seed(seed)
        return {salt: generator.draw() for salt, generator in self._all.items()}

    def _wake(self, untouched: dict[int, Any]) -> bool:
        """Note the generators whose next draw shows that they were used. Return whether there were any."""
        woken = [salt for salt, first in untouched.items() if self._all[salt].draw() != first]
        for salt in woken:
            del self._idle[salt]
            self._used[salt] = self._all[salt]
        return bool(woken)
