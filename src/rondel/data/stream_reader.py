"""Reads one copy of a stream, in a worker or in the rank itself, and keeps track of its place.

A place is a dict. "taken" counts the samples that have come from this copy. "state" is the stream's pickled
`state_dict()` from when "base" of them had, if it has one. Resuming loads that, and skips the difference.
"last" is the checksum of the last sample, which tells whether skipping has led to the same place.
"""

import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

from rondel.data.checksums import checksum
from rondel.data.options import Options
from rondel.data.order import EpochPlan, keys
from rondel.data.reader import collate
from rondel.data.seeding import SeededIterator, Seeder
from rondel.text.messages import say

Place = dict[str, Any]
START: Place = {"taken": 0, "base": 0, "state": None, "last": None}
_SKIP_AT_ONCE = 64


class Piece(NamedTuple):
    """A batch and the place after it. At the end: the last samples, uncollated, and the place before them."""

    place: Place
    batch: Any = None
    tail: list[Any] | None = None


class StreamEpoch(NamedTuple):
    """One rank's pass over a stream. A `sharded` stream holds this rank's share, and another all samples."""

    stream: Any
    options: Options
    plan: EpochPlan
    epoch: int
    sharded: bool = False

    @property
    def has_state(self) -> bool:
        return hasattr(self.stream, "state_dict") and hasattr(self.stream, "load_state_dict")

    def seed(self, purpose: str) -> int:
        return keys(self.plan.seed, purpose)[0]

    def samples(self, seeder: Seeder) -> SeededIterator:
        """All copies begin under one seed, since a stream may shuffle and then split."""
        return SeededIterator(self.stream, seeder, self.seed(f"stream {self.epoch}"))

    def collate(self, samples: list[Any], seeder: Seeder, name: str) -> Any:
        if not self.options.collate_fn:
            return collate(samples, self.options)
        with seeder.restoring_states():
            seeder.seed(self.seed(f"collate {self.epoch} {self.plan.rank} {name}"))
            return collate(samples, self.options)


class StreamReader:
    """Of a `sharded` stream it takes every sample. Of another it takes this rank's part of each step."""

    def __init__(self, walk: StreamEpoch, number: int) -> None:
        self._walk = walk
        self._name = f"stream {walk.epoch} {number} {walk.plan.rank if walk.sharded else ''}"
        self._seeder = Seeder([])
        self.first: int | None = None  # the checksum of the first sample

    def _take(self, count: int) -> list[Any]:
        samples = []
        if self._taken == self._base:
            samples = self._samples.take(1)
            self.first = checksum(samples)
            if samples:  # from here on, each copy draws numbers of its own
                self._samples.take(0, self._walk.seed(f"{self._name} {self._base}"))
        samples += self._samples.take(count - len(samples))
        self._taken += len(samples)
        return samples

    def _resume(self, place: Place) -> None:
        if place["state"] is not None:
            self._walk.stream.load_state_dict(pickle.loads(place["state"]))
        self._taken = self._base = place["base"]
        self._samples = self._walk.samples(self._seeder)
        last = None
        while (left := place["taken"] - self._taken) and (last := self._take(min(left, _SKIP_AT_ONCE))[-1:]):
            pass
        if last is not None and place["last"] is not None and checksum(last) != place["last"]:
            say(
                f"the stream is not the one that was saved, at sample {place['taken']}. Unless only its "
                "augmentation is new, the rest of this epoch may repeat or miss samples. Seed its shuffle."
            )

    def _place(self, samples: list[Any]) -> Place:
        place = START | {"taken": self._taken, "last": checksum(samples[-1:])}
        if self._walk.has_state:
            place |= {"base": self._taken, "state": pickle.dumps(self._walk.stream.state_dict())}
        return place

    def pieces(self, place: Place) -> Iterator[Piece]:
        """Stays a step behind the stream, so that the tail has enough samples to give each rank some."""
        self._resume(place)
        plan = self._walk.plan
        rank, size = (0, 1) if self._walk.sharded else (plan.rank, plan.size)
        count, start = plan.batch_size * size, plan.batch_size * rank
        held = self._take(count)
        while len(held) == count:
            after = self._place(held)
            if len(following := self._take(count)) < count:
                held += following
                break
            mine = held[start : start + plan.batch_size]
            yield Piece(after, self._walk.collate(mine, self._seeder, f"{self._name} {after['taken']}"))
            held, place = following, after
        yield Piece(place, tail=held)
