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


def has_state(stream: Any) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


def first_seed(plan: EpochPlan, epoch: int) -> int:
    """The same for all copies up to their first sample, since a stream may shuffle and then split."""
    return keys(plan.seed, f"stream {epoch}")[0]


def make_batch(samples: list[Any], options: Options, seeder: Seeder, seed: int) -> Any:
    if not options.collate_fn:
        return collate(samples, options)
    with seeder.restoring_states():
        seeder.seed(seed)
        return collate(samples, options)


class StreamReader:
    """Of a `sharded` stream it takes every sample. Of another it takes this rank's part of each step."""

    def __init__(
        self, stream: Any, options: Options, plan: EpochPlan, epoch: int, number: int, *, sharded: bool
    ) -> None:
        self._stream, self._options, self._plan, self._epoch = stream, options, plan, epoch
        self._name = f"stream {epoch} {number} {plan.rank if sharded else ''}"
        self._rank, self._size = (0, 1) if sharded else (plan.rank, plan.size)
        self._seeder = Seeder([])
        self.first: int | None = None  # the checksum of the first sample

    def _take(self, count: int) -> list[Any]:
        samples = []
        if self._taken == self._base:
            samples = self._samples.take(1)
            self.first = checksum(samples)
            if samples:
                self._samples.take(0, keys(self._plan.seed, f"{self._name} {self._base}")[0])
        samples += self._samples.take(count - len(samples))
        self._taken += len(samples)
        return samples

    def _resume(self, place: Place) -> None:
        if place["state"] is not None:
            self._stream.load_state_dict(pickle.loads(place["state"]))
        self._taken = self._base = place["base"]
        self._samples = SeededIterator(self._stream, self._seeder, first_seed(self._plan, self._epoch))
        last = None
        while (left := place["taken"] - self._taken) and (last := self._take(min(left, _SKIP_AT_ONCE))[-1:]):
            pass
        if last is not None and place["last"] is not None and checksum(last) != place["last"]:
            say(
                f"the stream differs from the one that was saved, at sample {place['taken']}. Unless only "
                "its augmentation is new, the rest of this epoch may repeat or miss samples. Seed its "
                "shuffle."
            )

    def _place(self, samples: list[Any]) -> Place:
        if has_state(self._stream):
            return START | {
                "taken": self._taken,
                "base": self._taken,
                "state": pickle.dumps(self._stream.state_dict()),
            }
        return START | {"taken": self._taken, "last": checksum(samples[-1:])}

    def pieces(self, place: Place) -> Iterator[Piece]:
        """Stays a step behind the stream, so that the tail has enough samples to give each rank some."""
        self._resume(place)
        count, start = self._plan.batch_size * self._size, self._plan.batch_size * self._rank
        held = self._take(count)
        while len(held) == count:
            after = self._place(held)
            if len(following := self._take(count)) < count:
                held += following
                break
            seed = keys(self._plan.seed, f"collate {self._name} {self._plan.rank} {after['taken']}")[0]
            mine = held[start : start + self._plan.batch_size]
            yield Piece(after, make_batch(mine, self._options, self._seeder, seed))
            held, place = following, after
        yield Piece(place, tail=held)
