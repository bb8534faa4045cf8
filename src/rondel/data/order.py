"""The sample order, as arithmetic: (seed, epoch, position) -> index, in constant time and memory.

Saved loader states and splits mean what these functions say, so their results may never change.
"""

import hashlib
import struct
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

_MASK = (1 << 64) - 1
# A Feistel network mixes a small range badly, so up to this length the order is a sorted table.
_TABLE = 1024


@lru_cache(64)
def keys(seed: int, purpose: int | str) -> tuple[int, ...]:
    return struct.unpack("<6Q", hashlib.blake2b(f"{seed} {purpose}".encode(), digest_size=48).digest())


def _hash(value: Any, key: int) -> Any:
    """32 well-mixed bits. An int and a uint64 array give the same answers."""
    value = (value + key) * 0x9E3779B97F4A7C15 & _MASK
    return ((value ^ value >> 32) * 0xD6E8FEB86659FD93 & _MASK) >> 32


@lru_cache(8)
def _table(length: int, key: int) -> np.ndarray:
    return _hash(np.arange(length, dtype=np.uint64), key).argsort(kind="stable")


def _scramble(value: Any, length: int, rounds: tuple[int, ...]) -> Any:
    """A Feistel network on a grid of about sqrt(length) squared, which overshoots by less than a row."""
    bits = length.bit_length() // 2
    mask, rows = (1 << bits) - 1, -(-length >> bits)
    high, low = value >> bits, value & mask
    for first, second in zip(rounds[::2], rounds[1::2], strict=True):
        high = (high + _hash(low, first)) % rows
        low = (low + _hash(high, second)) & mask
    return high << bits | low


def permute(positions: Any, length: int, rounds: tuple[int, ...]) -> Any:
    """Where a shuffle of `range(length)` takes a position, or an int64 array of them."""
    if length <= _TABLE:
        return _table(length, rounds[0])[positions]
    if isinstance(positions, int):
        while (positions := _scramble(positions, length, rounds)) >= length:
            pass
        return positions
    indices = _scramble(positions.view(np.uint64), length, rounds).view(np.int64)
    outside = np.flatnonzero(indices >= length)
    if len(outside):  # going on along the cycle keeps it a permutation
        indices[outside] = permute(indices[outside], length, rounds)
    return indices


class Plan(NamedTuple):
    """How one rank walks through epochs. A position counts the samples that all ranks have taken."""

    length: int
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    rank: int
    size: int

    def steps(self, position: int) -> range:
        """The positions at which this rank takes a batch, from `position` to the end of the epoch."""
        stride = self.batch_size * self.size
        least = stride if self.drop_last else 1 if self.shuffle else self.rank + 1
        return range(position, self.length - least + 1, stride)

    def batches(self, epoch: int, steps: range) -> list[np.ndarray]:
        """This rank's indices at each of `steps`: a run of the step's samples, in rank order."""
        starts = np.array(steps) + self.rank * self.batch_size
        count = self.batch_size
        if (left := self.length - steps[-1]) < steps.step:
            # A short last step is shared evenly. A rank left with nothing repeats a sample of that step.
            each, extra = divmod(left, self.size)
            starts[-1] = steps[-1] + (self.rank * each + min(self.rank, extra) if each else self.rank % left)
            count = max(1, each + (self.rank < extra))
        indices = (starts[:, None] + np.arange(self.batch_size)).ravel()
        indices = indices[: len(indices) - self.batch_size + count]
        if self.shuffle:
            indices = permute(indices, self.length, keys(self.seed, epoch))
        return [indices[at : at + self.batch_size] for at in range(0, len(indices), self.batch_size)]


class Step(NamedTuple):
    """All that it takes to read one batch."""

    plan: Plan
    epoch: int
    position: int

    def following(self) -> "Step | None":
        """The step that comes next if the user just goes on, into the next epoch if need be."""
        plan = self.plan
        if len(steps := plan.steps(self.position)) > 1:
            return Step(plan, self.epoch, steps[1])
        return Step(plan, self.epoch + 1, 0) if plan.steps(0) else None
