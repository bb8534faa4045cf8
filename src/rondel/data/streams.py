"""Begins or resumes an epoch of an IterableDataset, and finds out whether it splits itself by rank."""

import copy
from contextlib import closing
from typing import Any

from rondel.data.checksums import checksum
from rondel.data.conventions import EpochSetter, declares_split
from rondel.data.options import Batches, Marks, Options
from rondel.data.order import EpochPlan
from rondel.data.peers import Peers, find_peers
from rondel.data.seeding import SeededIterator, Seeder
from rondel.data.stream_lanes import Lanes, Turn
from rondel.data.stream_reader import first_seed, has_state
from rondel.data.stream_sharing import Sharing
from rondel.data.workers import WorkerInfo, Workers
from rondel.text.messages import say, say_once

_HEAD = 32  # samples by which the ranks' streams are compared


def _head(stream: Any, options: Options, plan: EpochPlan, epoch: int, count: int = _HEAD) -> int:
    """A checksum of the stream's first samples. A forked copy reads them, and leaves the stream as it is."""

    samples = SeededIterator(stream, Seeder([]), first_seed(plan, epoch))

    def read(_: Turn) -> int:
        return checksum(samples.take(count))

    workers = Workers(read, WorkerInfo.all(1, stream, plan.seed, 0), options, plan.rank)
    with closing(workers):
        workers.start(iter([Turn(epoch)]))
        return workers.read()


def _is_sharded(stream: Any, options: Options, plan: EpochPlan, epoch: int, peers: Peers | None) -> bool:
    """Collective."""
    declared = declares_split(stream)
    if peers:
        name = "the start of a Loader's stream"
        heads = peers.gather(_head(stream, options, plan, epoch), name)
        if len(set(heads)) == 1:
            declared = False
        elif declared is None and peers.gather(_head(stream, options, plan, epoch), name) == heads:
            declared = True
        elif not declared:
            raise ValueError(
                "The ranks' streams begin with different samples, but that may come from an unseeded "
                "shuffle, and not from a split by rank. If each rank's stream holds its own share, pass "
                "sharded=True. If each holds all samples, seed its shuffle alike on all ranks, or split it "
                "by rank."
            )
    if plan.rank == 0:
        found = "its own share" if declared else "all samples, which the loader shares out"
        say_once(f"taking it that each rank's stream holds {found}. Pass sharded= to say so, or otherwise.")
    return bool(declared)


class StreamFeed:
    """A position counts steps. The marks hold the places."""

    def __init__(self, sharded: bool | None) -> None:
        self._sharded = sharded
        self._found: tuple[object, int, bool] | None = (
            None  # in which job, of which stream, and whether sharded
        )
        self._epochs = EpochSetter()
        # For each epoch, the stream's state at its start, and the checksum of its first sample.
        self._starts: dict[int, Any] = {}
        self._firsts: dict[int, int | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_found": None}

    def steps(self, plan: EpochPlan, stream: Any) -> int:
        """Right for a sharded stream only if its length is this rank's, and all ranks have as much."""
        sharded = declares_split(stream) if self._sharded is None else self._sharded
        length, step = len(stream), plan.batch_size * (1 if sharded else plan.size)
        return length // step if plan.drop_last else -(-length // step)

    def _rewind(self, stream: Any, options: Options, plan: EpochPlan, epoch: int) -> None:
        """If this epoch has been begun before, the rank's own copy has moved on.

        Some streams then go on from there. Others start again by themselves, and their state from before an
        epoch is that of the end of the last, which must not be loaded.
        """
        if epoch not in self._starts:
            self._starts[epoch] = copy.deepcopy(stream.state_dict())
        elif _head(stream, options, plan, epoch, 1) != self._firsts.get(epoch):
            stream.load_state_dict(copy.deepcopy(self._starts[epoch]))

    def _decide(
        self, stream: Any, options: Options, plan: EpochPlan, epoch: int, peers: Peers | None
    ) -> bool:
        if self._sharded is not None or plan.size == 1:
            return bool(declares_split(stream) if self._sharded is None else self._sharded)
        job = peers and peers.job  # after a reset all ranks find out again, since some are new
        if not self._found or self._found[0] is not job or self._found[1] != id(stream):
            self._found = job, id(stream), _is_sharded(stream, options, plan, epoch, peers)
        return self._found[2]

    def batches(
        self, stream: Any, options: Options, plan: EpochPlan, epoch: int, position: int, saved: Marks
    ) -> Batches:
        self._epochs.set(stream, epoch)
        if has_state(stream) and not options.num_workers:
            self._rewind(stream, options, plan, epoch)
        peers = find_peers(plan.rank, plan.size)
        if position and saved["size"] == plan.size:
            sharded = saved["sharded"]
        else:
            sharded = self._decide(stream, options, plan, epoch, peers)
            if position and (sharded or saved["sharded"]):
                say(
                    f"epoch {epoch} starts again: its stream is split by rank, and was saved with "
                    f"{saved['size']} ranks, not {plan.size}. A stream that was given its rank must be built "
                    "anew for the new size."
                )
                position = 0
        owner, places = plan.rank if sharded else 0, dict(saved["places"]) if position else {}
        mine = {int(key.split(".")[1]): place for key, place in places.items() if key.startswith(f"{owner}.")}
        if sharded and not peers and plan.size > 1:
            if position and not mine:
                raise ValueError(
                    f"The state is not rank {plan.rank}'s. Outside a job, each rank must save its own."
                )
            say_once(
                "the loader cannot reach the other ranks, so those with a shorter stream take fewer steps"
            )
        with closing(Lanes(stream, options, plan, epoch, mine, sharded=sharded)) as lanes:
            sharing = Sharing(lanes, options, plan, places, peers if sharded else None, sharded=sharded)
            for step, batch in enumerate(sharing.batches(epoch), position + 1):
                if step == 1 and lanes.own:
                    self._firsts[epoch] = lanes.own.first
                yield batch, step, {"size": plan.size, "sharded": sharded, "places": dict(places)}
                del batch
