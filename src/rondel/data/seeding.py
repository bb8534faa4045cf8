"""Seeds a user's code, so that its random numbers depend only on the seed, the epoch and the sample."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from rondel.data.generators import find_generators


class _Generator(NamedTuple):
    seed: Callable[[int], Any]
    draw: Callable[[], Any]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]


def _adapt(source: Any) -> _Generator:
    if source is random or type(source) is random.Random:
        return _Generator(source.seed, source.random, source.getstate, source.setstate)
    if type(source) is torch.Generator:
        draw = partial(torch.randint, 1 << 62, (), generator=source, device="cpu")
        return _Generator(source.manual_seed, lambda: draw().item(), source.get_state, source.set_state)
    if type(source) is np.random.Generator:
        bits = source.bit_generator
        put = partial(setattr, bits, "state")
        return _Generator(lambda seed: put(type(bits)(seed).state), source.random, lambda: bits.state, put)
    return _Generator(source.seed, source.random, partial(source.get_state, legacy=False), source.set_state)


class Seeder:
    """Seeds the global generators of Python, NumPy and torch, and those of the objects in `roots`.

    Seeding them all takes longer than reading a small sample. So a generator is seeded for each sample only
    once it has been seen in use. If that happens late, the batch that revealed it is read again.
    """

    def __init__(self, roots: list[Any]) -> None:
        found = random, np.random, torch.default_generator, *find_generators(roots)
        sources = {id(each): each for each in found}.values()
        # Each generator gets its own salt: NumPy and torch share an algorithm, and would draw the same bits.
        self._all = {number * 0x85EBCA6B & 0xFFFFFFFF: _adapt(each) for number, each in enumerate(sources)}
        self._used: dict[int, _Generator] = {}
        self._probed = False
        with self.restoring_states():
            self._idle = self._first_numbers(0)

    def get_states(self) -> list[Any]:
        return [generator.get_state() for generator in self._all.values()]

    def set_states(self, states: list[Any]) -> None:
        for generator, state in zip(self._all.values(), states, strict=True):
            generator.set_state(state)

    @contextmanager
    def restoring_states(self) -> Iterator[None]:
        """Keeps the training loop's own random numbers independent of the loader."""
        states = self.get_states()
        try:
            yield
        finally:
            self.set_states(states)

    def seed(self, seed: int) -> None:
        for salt, generator in self._all.items():
            generator.seed(seed ^ salt)

    def map(
        self,
        transform: Callable[[Any], Any],
        read: Callable[[Any], Iterable[Any]],
        indices: np.ndarray | list[Any],
        seeds: list[int],
    ) -> list[Any]:
        """Apply `transform` to each item of `read(indices)`, under the item's own 32-bit seed."""
        if not self._probed:  # seed all for the very first sample, which reveals most of those in use
            self._probed = True
            expected = self._first_numbers(seeds[0])
            self.seed(seeds[0])
            first = [transform(item) for item in read(indices[:1])]
            self._mark_used(expected)
            return first + (self.map(transform, read, indices[1:], seeds[1:]) if seeds[1:] else [])
        while True:
            for salt in self._idle:
                self._all[salt].seed(salt)
            items = []
            for item, seed in zip(read(indices), seeds, strict=True):
                for salt, generator in self._used.items():
                    generator.seed(seed ^ salt)
                items.append(transform(item))
            if not self._mark_used(self._idle):
                return items

    def _first_numbers(self, seed: int) -> dict[int, Any]:
        self.seed(seed)
        return {salt: generator.draw() for salt, generator in self._all.items()}

    def _mark_used(self, expected: dict[int, Any]) -> bool:
        """A generator was used if its next number is not the first of its seed. Return whether any was."""
        used = [salt for salt, first in expected.items() if self._all[salt].draw() != first]
        for salt in used:
            del self._idle[salt]
            self._used[salt] = self._all[salt]
        return bool(used)


class SeededIterator:
    """Goes through a sampler or a stream under random states of its own, which last from take to take."""

    def __init__(self, source: Iterable[Any], seeder: Seeder, seed: int) -> None:
        self._seeder = seeder
        with seeder.restoring_states():
            seeder.seed(seed)
            self._states = seeder.get_states()
        self._items = chain(source)  # which stays at its end, though an iterator may start again

    def take(self, count: int, seed: int | None = None) -> list[Any]:
        with self._seeder.restoring_states():
            self._seeder.set_states(self._states) if seed is None else self._seeder.seed(seed)
            items = list(islice(self._items, count))
            self._states = self._seeder.get_states()
        return items
