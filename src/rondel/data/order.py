"""The sample order, as arithmetic: (seed, epoch, position) -> index, in constant time and memory.

Saved loader states and splits mean what these functions say, so their results may never change.
"""

import hashlib
import struct
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

_MASK = (1 << 32) - 1
# A Feistel network mixes a small range badly, so up to this length the order is a sorted table.
_TABLE = 1024


@lru_cache(64)
def keys(seed: int, purpose: int | str) -> tuple[int, ...]:
    return struct.unpack("<6I", hashlib.blake2b(f"{seed} {purpose}".encode(), digest_size=24).digest())


def _hash(value: Any, key: int) -> Any:
    """32 bits, of which the high ones are well mixed. An int and a uint32 array give the same answers."""
    value = (value ^ key) * 0x9E3779B1
    if isinstance(value, int):
        value &= _MASK
        return (value ^ value >> 15) * 0x85EBCA6B & _MASK
    return (value ^ value >> 15) * 0x85EBCA6B


@lru_cache(8)
def _table(length: int, rounds: tuple[int, ...]) -> np.ndarray:
    return reduce(_hash, rounds, np.arange(length, dtype=np.uint32)).argsort()


def _scramble(high: Any, low: Any, rows: int, bits: int, rounds: tuple[int, ...]) -> tuple[Any, Any]:
    """A Feistel network on a grid of `rows` by `2**bits`."""
    for first, second in zip(rounds[::2], rounds[1::2], strict=True):
        high = high + (_hash(low, first) >> 1)
        high -= high // rows * rows  # NumPy has vector code for //, but not for %
        low = low ^ _hash(high, second) >> 32 - bits
    return high, low


def permute(positions: Any, length: int, rounds: tuple[int, ...]) -> Any:
    """Where a shuffle of `range(length)` takes a position, or an int64 array of them."""
    if length <= _TABLE:
        return _table(length, rounds)[positions]
    # The grid is about square, and overshoots the length by less than a row.
    bits = length.bit_length() // 2
    high, low, rows = positions >> bits, positions & (1 << bits) - 1, -(-length >> bits)
    if isinstance(positions, int):
        high, low = _scramble(high, low, rows, bits, rounds)
        index = high << bits | low
        return index if index < length else permute(index, length, rounds)
    high, low = _scramble(high.astype(np.uint32), low.astype(np.uint32), rows, bits, rounds)
    indices = high.astype(np.int64) << bits | low
    outside = np.flatnonzero(indices >= length)
    if len(outside):  # cycle walking keeps it a permutation
        indices[outside] = permute(indices[outside], length, rounds)
    return indices


class EpochPlan(NamedTuple):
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

    plan: EpochPlan
    epoch: int
    position: int

    def following(self) -> "Step | None":
        """The step that comes next if the user just goes on, into the next epoch if need be."""
        plan = self.plan
        if len(steps := plan.steps(self.position)) > 1:
            return Step(plan, self.epoch, steps[1])
        return Step(plan, self.epoch + 1, 0) if plan.steps(0) else None
