"""A rank's copies of a stream for one epoch: one in the rank itself, or one in each worker that is of use."""

from collections import deque
from collections.abc import Iterator
from itertools import chain, repeat
from typing import NamedTuple

from rondel.data.stream_reader import START, Piece, Place, StreamEpoch, StreamReader
from rondel.data.workers import WorkerInfo, Workers
from rondel.text.messages import say_once


class Turn(NamedTuple):
    """A worker's task, which is only to go on."""

    epoch: int


class _Answer(NamedTuple):
    piece: Piece
    asked: set[str]
    first: int | None


class Lanes:
    """Gives the copies' batches in turn. `saved` has the places at which to go on, by the copy's number.

    To a place it adds "copies", their number, and "turn", which counts the batches of all of them.
    """

    def __init__(self, walk: StreamEpoch, saved: dict[int, Place]) -> None:
        self._walk, self._saved = walk, saved
        self._workers: list[Workers] = []
        self.own: StreamReader | None = None  # the reader in the rank itself
        self.tails: dict[int, Piece] = {}
        self._turn = max((place["turn"] for place in saved.values()), default=0)
        # A saved epoch ends with the copies that it began with, whatever num_workers is now.
        self._copies = next(iter(saved.values()))["copies"] if saved else max(walk.options.num_workers, 1)
        if self._copies == 1 and not walk.options.num_workers:
            self.own = StreamReader(walk, 0)
            lanes = [self.own.pieces(saved.get(0, START))]
        else:
            lanes = self._start_workers()
        self._copies = len(lanes)
        self._lanes = deque(sorted(enumerate(lanes), key=lambda lane: saved.get(lane[0], {}).get("turn", 0)))

    def _fork(self, info: WorkerInfo) -> Iterator[_Answer]:
        reader = StreamReader(self._walk, info.number)
        pieces = reader.pieces(self._saved.get(info.number, START))

        def read(_: Turn) -> _Answer | None:
            piece = next(pieces, None)
            if "num_workers" not in info.asked:  # the others may never start, so it must not split later on
                info.count = 1
            return piece and _Answer(piece, info.asked, reader.first)

        self._workers.append(workers := Workers(read, [info], self._walk.options, self._walk.plan.rank))
        workers.start(repeat(Turn(self._walk.epoch)))
        return iter(workers.read, None)

    def _start_workers(self) -> list[Iterator[Piece]]:
        """More than one reads only if the stream splits itself among them, or samples would repeat."""
        walk = self._walk
        # Their seeds are the same on all ranks, since a stream may shuffle by them.
        first, *others = WorkerInfo.all(self._copies, walk.stream, walk.plan.seed, walk.epoch)
        lanes = [self._fork(first)]

        def peek(number: int) -> _Answer:
            answer = next(lanes[number])
            lanes[number] = chain([answer], lanes[number])
            return answer

        if self._saved:
            lanes += map(self._fork, others)
        elif others:
            head = peek(0)
            if head.asked or walk.options.worker_init_fn:
                lanes += map(self._fork, others)
            # A stream may use a worker's number only as a seed. Then its copies begin alike.
            if len(lanes) == 1 or ("num_workers" not in head.asked and peek(1).first == head.first):
                say_once("the stream does not split itself among workers (get_worker_info), so one reads it")
                del lanes[1:]
                for workers in self._workers[1:]:
                    workers.close()
        return [(answer.piece for answer in lane) for lane in lanes]

    def next(self) -> tuple[int, Piece] | None:
        """The next batch and its copy's number. Once that is None, `tails` is complete."""
        while self._lanes:
            number, lane = self._lanes.popleft()
            piece = next(lane)
            self._turn += piece.tail is None
            piece = piece._replace(place=piece.place | {"copies": self._copies, "turn": self._turn})
            if piece.tail is None:
                self._lanes.append((number, lane))
                return number, piece
            self.tails[number] = piece
        return None

    def close(self) -> None:
        for workers in self._workers:
            workers.close()
