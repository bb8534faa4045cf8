"""A rank's copies of a stream for one epoch: one in the rank itself, or one in each worker that is of use."""

from collections import deque
from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any, NamedTuple

from rondel.data.options import Options
from rondel.data.order import EpochPlan
from rondel.data.stream_reader import START, Piece, Place, StreamReader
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

    def __init__(
        self,
        stream: Any,
        options: Options,
        plan: EpochPlan,
        epoch: int,
        saved: dict[int, Place],
        *,
        sharded: bool,
    ) -> None:
        self._stream, self._options, self._plan, self._epoch = stream, options, plan, epoch
        self._saved, self._sharded = saved, sharded
        self._workers: list[Workers] = []
        self.own: StreamReader | None = None  # the reader in the rank itself
        self.tails: dict[int, Piece] = {}
        self._turn = max((place["turn"] for place in saved.values()), default=0)
        # A saved epoch ends with the copies that it began with, whatever num_workers is now.
        self._copies = next(iter(saved.values()))["copies"] if saved else max(options.num_workers, 1)
        if self._copies == 1 and not options.num_workers:
            self.own = self._reader(0)
            lanes = [self.own.pieces(saved.get(0, START))]
        else:
            lanes = self._start_workers()
        self._copies = len(lanes)
        self._lanes = deque(sorted(enumerate(lanes), key=lambda lane: saved.get(lane[0], {}).get("turn", 0)))

    def _reader(self, number: int) -> StreamReader:
        return StreamReader(
            self._stream, self._options, self._plan, self._epoch, number, sharded=self._sharded
        )

    def _fork(self, info: WorkerInfo) -> Iterator[_Answer]:
        reader = self._reader(info.number)
        pieces = reader.pieces(self._saved.get(info.number, START))

        def read(_: Turn) -> _Answer | None:
            piece = next(pieces, None)
            if "num_workers" not in info.asked:  # the others may never start, so it must not split later on
                info.count = 1
            return piece and _Answer(piece, info.asked, reader.first)

        self._workers.append(workers := Workers(read, [info], self._options, self._plan.rank))
        workers.start(repeat(Turn(self._epoch)))
        return iter(workers.read, None)

    def _start_workers(self) -> list[Iterator[Piece]]:
        """More than one reads only if the stream splits itself among them, or samples would repeat."""
        first, *others = WorkerInfo.all(self._copies, self._stream, self._plan.seed, self._plan.rank)
        lanes = [self._fork(first)]

        def peek(number: int) -> _Answer:
            answer = next(lanes[number])
            lanes[number] = chain([answer], lanes[number])
            return answer

        if self._saved:
            lanes += map(self._fork, others)
        elif others:
            head = peek(0)
            if head.asked or self._options.worker_init_fn:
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
