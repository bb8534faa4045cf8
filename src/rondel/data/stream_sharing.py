"""Shares out the batches of a stream, so that each sample goes to one rank and all ranks take as many steps.

If every rank's stream holds all samples, each keeps its part of every step. If the stream is sharded, which
is to say that it splits itself by rank, the ranks exchange their places at each step, and a rank that has run
dry is sent a batch by one that has not. Either way the last samples are pooled and shared evenly, and every
rank knows every place, so that all have the same state.
"""

from collections.abc import Iterator
from itertools import chain, count
from typing import Any, cast

from rondel.data.checksums import checksum
from rondel.data.order import share
from rondel.data.peers import Peers
from rondel.data.seeding import Seeder
from rondel.data.stream_lanes import Lanes
from rondel.data.stream_reader import Piece, Place, StreamEpoch
from rondel.errors import MismatchError
from rondel.text.messages import say_once

# By "rank.copy". The rank is 0 throughout unless the stream is sharded.
Places = dict[str, Place]


class Sharing:
    """One epoch's steps. It keeps `places` up to date with the batches that all ranks have been given."""

    def __init__(self, walk: StreamEpoch, lanes: Lanes, places: Places, peers: Peers | None) -> None:
        self._walk, self._lanes, self._places = walk, lanes, places
        self._owner, self._peers = (walk.plan.rank, peers) if walk.sharded else (0, None)
        self._twins = None if walk.sharded else peers  # the ranks whose streams must equal this one
        self._rank, self._size = (0, 1) if walk.sharded and not peers else (walk.plan.rank, walk.plan.size)

    def _gather(self, value: Any) -> list[Any]:
        return self._peers.gather(value, "a step of a Loader's stream") if self._peers else [value]

    def _next(self) -> tuple[str, Piece] | None:
        found = self._lanes.next()
        return found and (f"{self._owner}.{found[0]}", found[1])

    def _step(self, step: int) -> tuple[Piece | None, Places, list[int]]:
        """This rank's piece, the places after the step, and the ranks for which no whole batch is left."""
        mine = self._next()
        steps, notes = zip(*self._gather((step, mine and (mine[0], mine[1].place))), strict=True)
        if len(set(steps)) > 1:
            raise MismatchError(
                f"the ranks are at different steps of a Loader's stream: {list(steps)}. All must go through "
                "it together, also to look at one batch. For one rank alone, pass world_size=1."
            )
        moved = dict(filter(None, notes))
        if not self._peers:
            return mine and mine[1], moved, [] if mine else list(range(self._size))
        dry = [rank for rank, note in enumerate(notes) if not note]
        givers = [rank for rank, note in enumerate(notes) if note]
        while dry and givers:
            asked = [givers[(step + at) % len(givers)] for at in range(min(len(dry), len(givers)))]
            gifts = self._gather(self._next() if self._rank in asked else None)
            for giver in asked:
                if not (gift := gifts[giver]):
                    givers.remove(giver)
                    continue
                moved[gift[0]] = gift[1].place
                if dry.pop() == self._rank:
                    mine = gift
        return mine and mine[1], moved, dry

    def _compare(self, twins: Peers, piece: Piece | None) -> None:
        mine = piece.place["last"] if piece else checksum([end.tail for end in self._lanes.tails.values()])
        if len(set(twins.gather(mine, "a check of a Loader's stream"))) > 1:
            say_once(
                "the ranks' streams differ, though each should hold all samples in one order. Unless only "
                "their augmentation differs, samples repeat and go missing. Seed the shuffle."
            )

    def batches(self) -> Iterator[Any]:
        for step in count():
            piece, moved, dry = self._step(step)
            if self._twins and step and (dry or step.bit_count() == 1):  # at steps 1, 2, 4, ... and the last
                self._compare(self._twins, piece)
            if dry:
                break
            self._places |= moved
            yield cast(Piece, piece).batch
        yield from self._last_steps(piece, moved, dry)

    def _last_steps(self, piece: Piece | None, moved: Places, dry: list[int]) -> Iterator[Any]:
        """The ranks in `dry` take their part of the next step from the pool, and then all ranks do."""
        tails = self._gather([(f"{self._owner}.{n}", tail) for n, tail in sorted(self._lanes.tails.items())])
        pool = [
            (sample, key, tail.place, tail.place["taken"] + at)
            for key, tail in chain.from_iterable(tails)
            for at, sample in enumerate(tail.tail, 1)
        ]
        batch_size, size, served = self._walk.plan.batch_size, self._size, self._size - len(dry)
        if self._walk.plan.drop_last:
            steps = (served + len(pool) // batch_size) // size
            del pool[max(steps * size - served, 0) * batch_size :]
        else:
            steps = -(-(served + -(-len(pool) // batch_size)) // size)
        if steps and len(pool) < steps * size - served:
            say_once("the stream's last step has fewer samples than ranks, so some repeat. See drop_last.")
        seeder, takers, left = Seeder([]), dry, steps * size - served
        for step in range(steps):
            # Batches stay full for as long as that leaves a sample for each that is still to come.
            left -= len(takers)
            wanted = min(len(takers) * batch_size, max(len(pool) - left, len(takers)))
            taken, pool = pool[:wanted], pool[wanted:]
            if self._rank in takers:
                mine = taken[share(len(taken), takers.index(self._rank), len(takers))]
                batch = self._walk.collate([each[0] for each in mine], seeder, f"last {step}")
            else:
                batch = cast(Piece, piece).batch
            last = {key: (sample, place, number) for sample, key, place, number in taken}
            for key, (sample, place, number) in last.items():
                moved[key] = place | {"taken": number, "last": checksum([sample])}
            self._places |= moved
            yield batch
            takers = list(range(size))
