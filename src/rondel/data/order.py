"""The sample order, as arithmetic: (seed, epoch, position) -> index, in constant time and memory.

Saved loader states and splits mean what these functions say, so their results may never change.
"""

import hashlib
import struct
from collections.abc import Iterator
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

_MASK = (1 << 32) - 1
# A Feistel network mixes a small range badly, so up to this length the order is a sorted table.
_TABLE = 1024
MAX_WINDOW = 1 << 15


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


def _permute_by(places: np.ndarray, owners: np.ndarray, length: int, rounds: tuple[int, ...]) -> np.ndarray:
    """One shuffle of `range(length)`, which each owner rotates by an amount of its own."""
    turns = _hash(owners.astype(np.uint32), rounds[2]) >> 4
    return (permute(places, length, rounds) + turns) % max(length, 1)


class Blocks(NamedTuple):
    """A shuffle that reads runs of `size` neighbouring samples, from `window` places at a time.

    The dataset is rotated, and cut into `window` equal lanes. Each lane is cut into runs. A lane's runs are
    shuffled, and so are the samples of each run. Positions are dealt to the lanes in turn. So every stretch
    of an epoch draws evenly on the whole file, however that is sorted.
    """

    size: int
    window: int

    def runs(
        self, positions: np.ndarray, length: int, rounds: tuple[int, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The first index and the size of each position's run, which may wrap around the dataset's end."""
        depths, turns = np.divmod(positions, self.window)
        each, extra = divmod(length, self.window)
        whole, rest = divmod(each, self.size)
        lanes, slots = permute(turns, self.window, rounds), depths // self.size
        starts, sizes = np.full_like(positions, whole * self.size), np.full_like(positions, rest)
        inside = slots < whole  # a lane's last, short run keeps its place
        starts[inside] = _permute_by(slots[inside], lanes[inside], whole, rounds) * self.size
        sizes[inside] = self.size
        last = depths == each  # the first `extra` lanes have one sample more
        lanes[last], starts[last], sizes[last] = permute(turns[last], extra, rounds), each, 1
        rotation = (rounds[0] << 30 ^ rounds[1]) % length
        return (rotation + lanes * each + np.minimum(lanes, extra) + starts) % length, sizes

    def permute(self, positions: np.ndarray, length: int, rounds: tuple[int, ...]) -> np.ndarray:
        starts, sizes = self.runs(positions, length, rounds)
        places = positions // self.window % self.size
        for size in {self.size, length // self.window % self.size} - {0, 1}:
            chosen = sizes == size
            starts[chosen] += _permute_by(places[chosen], starts[chosen], size, rounds[::-1])
        return starts % length

    def by_lane(self, steps: range, length: int) -> np.ndarray:
        """The positions of each step, sorted so that a rank's part comes from the same lanes at every step.

        Lanes are ranked by their numbers with the bits reversed. That spreads any stretch of positions
        evenly over the ranking, also in a step that is smaller than the window.
        """
        positions = np.array(steps)[:, None] + np.arange(steps.step)
        ranking = _bit_reversed(self.window)[positions % self.window]
        ranking[positions >= length] = MAX_WINDOW
        return np.take_along_axis(positions, ranking.argsort(kind="stable"), 1)


@lru_cache(8)
def _bit_reversed(count: int) -> np.ndarray:
    return np.array([int(f"{number:015b}"[::-1], 2) for number in range(count)], np.uint16)


class EpochPlan(NamedTuple):
    """How one rank walks through epochs. A position counts the samples that all ranks have taken."""

    length: int
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    rank: int
    size: int
    blocks: Blocks | None = None

    def steps(self, position: int) -> range:
        """The positions at which this rank takes a batch, from `position` to the end of the epoch."""
        stride = self.batch_size * self.size
        least = stride if self.drop_last else 1 if self.shuffle else self.rank + 1
        return range(position, self.length - least + 1, stride)

    def positions(self, steps: range) -> np.ndarray:
        """This rank's positions in `steps`: a run of each step's samples, in rank order."""
        starts = np.array(steps) + self.rank * self.batch_size
        count = self.batch_size
        if (left := self.length - steps[-1]) < steps.step:
            part = share(left, self.rank, self.size)
            starts[-1], count = steps[-1] + part.start, part.stop - part.start
        positions = (starts[:, None] + np.arange(self.batch_size)).ravel()
        positions = positions[: len(positions) - self.batch_size + count]
        if self.blocks and self.size > 1:
            return self.blocks.by_lane(steps, self.length).ravel()[positions - steps[0]]
        return positions

    def batches(self, epoch: int, steps: range) -> list[np.ndarray]:
        """This rank's indices at each of `steps`."""
        indices = self.positions(steps)
        if self.shuffle:
            shuffle = self.blocks.permute if self.blocks else permute
            indices = shuffle(indices, self.length, keys(self.seed, epoch))
        return [indices[at : at + self.batch_size] for at in range(0, len(indices), self.batch_size)]


def share(count: int, rank: int, size: int) -> slice:
    """A rank's part of `count` samples that are shared evenly. A rank left with nothing repeats one."""
    each, extra = divmod(count, size)
    start = rank * each + min(rank, extra) if each else rank % count
    return slice(start, start + max(1, each + (rank < extra)))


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

    def onward(self) -> Iterator["Step"]:
        step: Step | None = self
        while step:
            yield step
            step = step.following()
