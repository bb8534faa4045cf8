"""Makes torch's process groups out of the job, which starts with the first and ends with the last."""

import multiprocessing
import os
import socket
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from rondel import settings
from rondel.backend.process_group import ProcessGroupRondel
from rondel.bootstrap import placement
from rondel.errors import StartError, name_ranks
from rondel.runtime import job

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
    return store if rank == 0 else dist.TCPStore(address, port, timeout=limit), rank, size


class _World:
    """The first group, of whose ranks all later ones are made."""

    def __init__(self, options: Any) -> None:
        self.job, members = _enter(options.store, options.group_rank, options.group_size)
        self.ranks = dict(zip(options.global_ranks_in_group or range(len(members)), members, strict=True))


_world: _World | None = None


def create(options: Any) -> ProcessGroupRondel:
    global _world
    world = _world = _world or _World(options)
    ranks = options.global_ranks_in_group or list(world.ranks)
    if outsiders := set(ranks) - set(world.ranks):
        raise StartError(
            f'the first "rondel" group lacks {name_ranks(outsiders)}, so no later one can have them. '
            "Make a group of all ranks first."
        )
    world.job.has_subgroups = True  # any two ranks may send and recv
    name, timeouts = options.group_id, world.job.engine.timeouts
    timeouts[name] = options.timeout.total_seconds()

    def close() -> None:
        global _world
        if not timeouts:  # it was the last group
            _world = None
            job.leave(_DOOR)

    members = tuple(world.ranks[rank] for rank in ranks)
    return ProcessGroupRondel(world.job.group(members, name), name, close)
