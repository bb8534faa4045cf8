"""Shares out the order that a sampler draws. Every rank draws all of it, under the same seed."""

from collections import deque
from collections.abc import Iterator
from itertools import chain, islice, tee
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from rondel.data.checksums import checksum
from rondel.data.conventions import EpochSetter, counts_for_itself, declares_split
from rondel.data.options import Batches, Marks
from rondel.data.order import EpochPlan, keys, share
from rondel.data.peers import find_peers
from rondel.data.reader import Draw
from rondel.data.seeding import SeededIterator, Seeder
from rondel.data.source import Source
from rondel.errors import MismatchError
from rondel.text.messages import say


def _plain(key: Any) -> Any:
    is_number = isinstance(key, np.integer) or (isinstance(key, torch.Tensor) and key.dim() == 0)
    return key.item() if is_number else key


class SamplerFeed:
    """A position counts what all ranks have taken from the sampler: indices, or a batch sampler's batches."""

    def __init__(self, sampler: Any, *, batches: bool, sharded: bool | None) -> None:
        self.sampler, self._batches, self._sharded = sampler, batches, sharded
        self._epochs = EpochSetter()

    def _is_sharded(self) -> bool:
        return bool(declares_split(self.sampler) if self._sharded is None else self._sharded)

    def _step_size(self, plan: EpochPlan) -> int:
        return (1 if self._batches else plan.batch_size) * (1 if self._is_sharded() else plan.size)

    def steps(self, plan: EpochPlan) -> int:
        length, step = len(self.sampler), self._step_size(plan)
        return length // step if plan.drop_last else -(-length // step)

    def _chunks(self, plan: EpochPlan, epoch: int) -> Iterator[list[Any]]:
        """The order, a piece at a time: it may have no end."""
        items, count = self._copies(), 64 if self._batches else 4096
        if self._is_sharded():  # it may count on the ranks' own seeds
            return iter(lambda: list(islice(items, count)), [])
        seeded = SeededIterator(items, Seeder([self.sampler]), keys(plan.seed, f"order {epoch}")[0])
        return iter(lambda: seeded.take(count), [])

    def _copies(self) -> Iterator[Any]:
        """A batch sampler may fill one list again and again."""
        for item in self.sampler:
            yield list(map(_plain, item)) if self._batches else item if type(item) is int else _plain(item)

    def _draws(
        self, plan: EpochPlan, epoch: int, position: int, items: Iterator[Any]
    ) -> Iterator[tuple[Draw, int]]:
        """This rank's batches from `position` on, each with the position after it."""
        sharded, count = self._is_sharded(), self._step_size(plan)
        rank, size = (0, 1) if sharded else (plan.rank, plan.size)
        while (step := list(islice(items, count))) and (len(step) == count or not plan.drop_last):
            after = position + len(step) * (plan.size if sharded else 1)
            if self._batches:
                if not all(step):
                    raise ValueError(
                        f"The batch sampler gave an empty batch, near batch {position} of the epoch."
                    )
                # Parts of a batch are batches too, so a short last step need not repeat any.
                while len(step) < size and len(step[at := int(np.argmax(list(map(len, step))))]) > 1:
                    step[at : at + 1] = step[at][: len(step[at]) // 2], step[at][len(step[at]) // 2 :]
            part = share(len(step), rank, size)
            # Seeds follow the place in the order, so a sample that is drawn twice is augmented in two ways.
            if self._batches or sharded:
                first = keys(plan.seed, f"draws {epoch} {position + plan.rank}")[0]
            else:
                first = keys(plan.seed, f"draws {epoch}")[0] + position + part.start
            yield Draw(epoch, first, step[part.start] if self._batches else step[part]), after
            position = after

    def batches(self, source: Source, plan: EpochPlan, epoch: int, position: int, saved: Marks) -> Batches:
        sharded, self_counting = self._is_sharded(), counts_for_itself(self.sampler)
        if not self_counting:
            self._epochs.set(self.sampler, epoch)
        chunks = self._chunks(plan, epoch)
        head = next(chunks, [])
        marks = {"size": plan.size} if sharded else {"checksum": checksum(head)}
        # A DistributedSampler deals out one order in turn, so its position holds at any world size.
        any_size = self_counting or isinstance(self.sampler, DistributedSampler)
        if position and saved != marks and not any_size:
            say(
                f"the sampler's order for epoch {epoch} is not the one that was saved, so the rest of this "
                "epoch may repeat or miss samples. An order should depend only on the epoch and the random "
                "generators."
            )
        items = chain(head, chain.from_iterable(chunks))
        deque(islice(items, 0 if self_counting else position // plan.size if sharded else position), 0)
        draws = self._draws(plan, epoch, position, items)

        def onward(first: Draw) -> Iterator[Draw]:
            nonlocal draws
            draws, ahead = tee(draws)
            return chain([first], (draw for draw, _ in ahead))

        peers = None if sharded else find_peers(plan.rank, plan.size)
        while current := next(draws, None):
            yield source.read(plan, current[0], onward), current[1], marks
            if peers:  # not before the first batch, which one rank alone may look at
                _compare(peers.gather(marks, "the order of a Loader's sampler"), epoch)
                peers = None


def _compare(marks: list[Marks], epoch: int) -> None:
    if others := [rank for rank, each in enumerate(marks) if each != marks[0]]:
        raise MismatchError(
            f"the samplers of ranks 0 and {others[0]} drew different orders for epoch {epoch}, so the loader "
            "cannot share one out. Give all ranks the same sampler, with no unseeded generator of its own. "
            "If it already splits by rank, pass sharded=True."
        )
