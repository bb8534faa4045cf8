"""Makes torch's process groups out of the job, which starts with the first and ends with the last."""

import multiprocessing
import os
import socket
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from rondel import settings
from rondel.backend import reset
from rondel.backend.process_group import ProcessGroupRondel
from rondel.bootstrap import elastic_client, placement
from rondel.errors import StartError, name_ranks
from rondel.runtime import doors, job
from rondel.runtime.group import Group

_DOOR = "dist"
_STORE_KEY = "torch store"


def _enter(store: Any, rank: int, size: int) -> tuple[job.Job, tuple[int, ...]]:
    """Collective. The job, and its ranks in torch's order: `hvd.init` may have numbered them already."""
    joined = job.enter(_DOOR, store, rank, size)
    try:
        if size == 1:
            return joined, (joined.rank,)
        if size != joined.size:
            raise StartError(
                f"a process group of {size} ranks was asked for, but hvd.init() has formed a job of "
                f"{joined.size}. Start with a group of all its ranks, then use new_group for some of them."
            )
        # Offsets, since equal notes cost the same at any size.
        offsets = joined.engine.run(joined.group().call("init_process_group", None, note=rank - joined.rank))
        asked = {member: member + offset for member, offset in offsets.items()}
        if absent := set(range(size)) - set(asked.values()):
            raise StartError(f"no process took {name_ranks(absent)}. Give each its own rank, or pass none.")
        return joined, tuple(sorted(asked, key=asked.__getitem__))
    except BaseException:
        job.leave(_DOOR)
        raise


def rendezvous(url: str) -> tuple[dist.Store, int, int] | None:
    """What env:// yields, with no variable of torch's. None where those variables are the way to meet."""
    given, place = dict(parse_qsl(urlparse(url).query)), placement.find()
    rank, size = int(given.get("rank", place.rank)), int(given.get("world_size", place.size))
    spawned = size != place.size or multiprocessing.parent_process()
    if place.launcher in ("torchrun", "env") or (spawned and "MASTER_ADDR" in os.environ):
        return None
    if elastic_client.is_worker() and not spawned:
        # A late worker is a job of its own until it trains, so that nobody waits for it to set up.
        return _meet(0, 1) if elastic_client.is_late() else _meet_next_round()
    return _meet(rank, size)


def _meet_next_round() -> tuple[dist.Store, int, int]:
    joined = elastic_client.persist(lambda: job.enter(_DOOR))
    return _meet(joined.rank, joined.size)


def _meet(rank: int, size: int) -> tuple[dist.Store, int, int]:
    joined, _ = _enter(None, rank, size)
    if size == 1:
        return dist.HashStore(), rank, size
    # rondel reads nothing from this store. It serves new_group(backend="gloo") and the like.
    limit = timedelta(seconds=settings.start_timeout())
    if rank == 0:
        address = joined.info.address
        listener = socket.create_server((address, 0), family=socket.getaddrinfo(address, 0)[0][0])
        where = address, listener.getsockname()[1]
        store = dist.TCPStore(*where, None, True, limit, master_listen_fd=listener.detach())
        joined.info.store.set(_STORE_KEY, where)
    joined.engine.run(joined.group().call("store", None))
    address, port = joined.info.store.get([_STORE_KEY])[_STORE_KEY]
    joined.engine.run(
        joined.group().call("store", None)
    )  # or rank 0 could hold the GIL before all have asked
    return store if rank == 0 else _connect(joined, address, port, limit), rank, size


def _connect(joined: job.Job, address: str, port: int, limit: timedelta) -> dist.Store:
    """In short tries, since torch would keep trying for minutes to reach a rank 0 that has just died."""
    deadline = time.monotonic() + limit.total_seconds()
    while True:
        try:
            store = dist.TCPStore(address, port, timeout=timedelta(seconds=2))
        except dist.DistError:
            joined.engine.tick()
            if time.monotonic() > deadline:
                raise
        else:
            store.set_timeout(limit)
            return store


class _World:
    """The first group, of whose ranks all later ones are made."""

    def __init__(self, store: Any, rank: int, size: int, ranks: Sequence[int] = ()) -> None:
        self.job, members = _enter(store, rank, size)
        self.ranks = dict(zip(ranks or range(len(members)), members, strict=True))

    def open(self, name: str, ranks: Sequence[int], timeout: float) -> tuple[Group, Callable[[], None]]:
        """A group of `ranks`, or of all if there are none, and what to call when it has been destroyed."""
        ranks = ranks or list(self.ranks)
        if outsiders := set(ranks) - set(self.ranks):
            raise StartError(
                f'the first "rondel" group lacks {name_ranks(outsiders)}, so no later one can have them. '
                "Make a group of all ranks first."
            )
        self.job.has_subgroups = True  # any two ranks may send and recv
        timeouts = self.job.engine.timeouts
        timeouts[name] = timeout

        def close() -> None:
            global _world
            if not timeouts:  # it was the last group
                _world = None
                job.leave(_DOOR)

        return self.job.group(tuple(self.ranks[rank] for rank in ranks), name), close


_world: _World | None = None


def create(options: Any, pg_options: Any) -> ProcessGroupRondel:
    global _world
    name, ranks = options.group_id, options.global_ranks_in_group
    if elastic_client.is_worker():
        reset.watch_wrappers()
        if not job.current and not multiprocessing.parent_process() and elastic_client.is_late():
            raise StartError("to join a running job, call init_process_group with no init_method or store.")
    _world = _world or _World(options.store, options.group_rank, options.group_size, ranks)
    group, close = _world.open(name, ranks, options.timeout.total_seconds())
    return ProcessGroupRondel(group, name, close, pg_options)


def _rejoin() -> dist.Store:
    global _world
    store, rank, size = _meet_next_round()
    _world = _World(None, rank, size)
    return store


def _attach(group: ProcessGroupRondel, timeout: float) -> None:
    assert _world
    group.attach(*_world.open(group.group_name, (), timeout))


def _reset_hooks() -> doors.ResetHooks:
    if not elastic_client.is_worker():  # its ranks never change
        return doors.ResetHooks()
    steps = reset.Reset(_rejoin, _attach)
    return doors.ResetHooks(leave=steps.leave, join=steps.join)


doors.resets[_DOOR] = _reset_hooks
