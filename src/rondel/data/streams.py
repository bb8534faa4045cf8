"""Begins or resumes an epoch of an IterableDataset, and finds out whether it splits itself by rank."""

import copy
from contextlib import closing
from typing import Any

from rondel.data.checksums import checksum
from rondel.data.conventions import EpochSetter, declares_split
from rondel.data.options import Batches, Marks
from rondel.data.order import EpochPlan
from rondel.data.peers import Peers, find_peers
from rondel.data.seeding import Seeder
from rondel.data.stream_lanes import Lanes, Turn
from rondel.data.stream_reader import StreamEpoch
from rondel.data.stream_sharing import Sharing
from rondel.data.workers import WorkerInfo, Workers
from rondel.text.messages import say, say_once

_HEAD = 32  # samples by which the ranks' streams are compared


def _head(walk: StreamEpoch, count: int = _HEAD) -> int:
    """A checksum of the stream's first samples. A forked copy reads them, and leaves the stream as it is."""
    samples, infos = walk.samples(Seeder([])), WorkerInfo.all(1, walk.stream, walk.plan.seed, walk.epoch)
    worker = Workers(lambda _: checksum(samples.take(count)), infos, walk.options, walk.plan.rank)
    with closing(worker):
        worker.start(iter([Turn(walk.epoch)]))
        return worker.read()


def _is_sharded(walk: StreamEpoch, peers: Peers | None) -> bool:
    """Collective. Each rank reads its start twice, since only a start that repeats says anything."""
    sharded = declares_split(walk.stream)
    if peers:
        heads, again = zip(*peers.gather((_head(walk), _head(walk)), "a Loader's stream"), strict=True)
        if len({*heads, *again}) == 1:
            sharded = False
        elif sharded is None and heads == again:
            sharded = True
        elif not sharded:
            raise ValueError(
                "The ranks' streams begin with different samples, but that may come from an unseeded "
                "shuffle, and not from a split by rank. If each rank's stream holds its own share, pass "
                "sharded=True. If each holds all samples, seed its shuffle alike on all ranks, or split it."
            )
    if walk.plan.rank == 0:
        found = "its own share" if sharded else "all samples, which the loader shares out"
        say_once(f"taking it that each rank's stream holds {found}. Pass sharded= to say so, or otherwise.")
    return bool(sharded)


class StreamFeed:
    """A position counts steps. The marks hold the places."""

    def __init__(self, sharded: bool | None) -> None:
        self._sharded = sharded
        self._found: tuple[object, Any, bool] | None = None  # a job, a stream, and whether it is sharded
        self._epochs = EpochSetter()
        # For each epoch, the stream's state at its start, and the checksum of its first sample.
        self._starts: dict[int, Any] = {}
        self._firsts: dict[int, int | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_found": None}

    def _is_known_sharded(self, stream: Any) -> bool:
        if self._sharded is not None:
            return self._sharded
        return self._found[2] if self._found else bool(declares_split(stream))

    def steps(self, plan: EpochPlan, stream: Any) -> int:
        """Right for a sharded stream only if its length is this rank's, and all ranks have as much."""
        length, step = len(stream), plan.batch_size * (1 if self._is_known_sharded(stream) else plan.size)
        return length // step if plan.drop_last else -(-length // step)

    def _rewind(self, walk: StreamEpoch) -> None:
        """If this epoch has been begun before, the rank's own copy has moved on.

        Some streams then go on from there. Others start again by themselves, and their state from before an
        epoch is that of the end of the last, which must not be loaded.
        """
        if walk.epoch not in self._starts:
            self._starts[walk.epoch] = copy.deepcopy(walk.stream.state_dict())
        elif _head(walk, 1) != self._firsts.get(walk.epoch):
            walk.stream.load_state_dict(copy.deepcopy(self._starts[walk.epoch]))

    def _decide(self, walk: StreamEpoch, peers: Peers | None) -> bool:
        job = peers and peers.job  # after a reset all ranks find out again, since some are new
        if not (self._found and self._found[0] is job and self._found[1] is walk.stream):
            unknown = self._sharded is None and walk.plan.size > 1
            self._found = (job, walk.stream, _is_sharded(walk, peers)) if unknown else None
        return self._is_known_sharded(walk.stream)

    def batches(self, walk: StreamEpoch, position: int, saved: Marks) -> Batches:
        plan, epoch = walk.plan, walk.epoch
        self._epochs.set(walk.stream, epoch)
        if walk.has_state and not walk.options.num_workers:
            self._rewind(walk)
        peers = find_peers(plan.rank, plan.size)
        same_size = position and saved["size"] == plan.size
        sharded = saved["sharded"] if same_size else self._decide(walk, peers)
        if position and not same_size and (sharded or saved["sharded"]):
            say(
                f"epoch {epoch} starts again: its stream is split by rank, and was saved by {saved['size']} "
                f"ranks, not {plan.size}. A stream that was given its rank must be built anew for that."
            )
            position = 0
        owner, places = plan.rank if sharded else 0, dict(saved["places"]) if position else {}
        mine = {int(key.split(".")[1]): place for key, place in places.items() if key.startswith(f"{owner}.")}
        if sharded and not peers and plan.size > 1:
            if position and not mine:
                raise ValueError(f"The state is not rank {plan.rank}'s. Outside a job, each saves its own.")
            say_once("the loader cannot reach the other ranks, so a shorter stream takes fewer steps")
        walk = walk._replace(sharded=sharded)
        with closing(Lanes(walk, mine)) as lanes:
            for step, batch in enumerate(Sharing(walk, lanes, places, peers).batches(), position + 1):
                if step == 1 and lanes.own:
                    self._firsts[epoch] = lanes.own.first
                yield batch, step, {"size": plan.size, "sharded": sharded, "places": dict(places)}
                del batch
