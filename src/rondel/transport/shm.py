"""Shared memory among the ranks of one host: setting it up, and the transport on top of the native core."""

import contextlib
import os
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from rondel import _core, settings
from rondel.bootstrap.rendezvous import JobInfo
from rondel.net import wire
from rondel.system.machine import memory_file
from rondel.transport.interface import Reduction, Tick

_SPIN_SECONDS = 0.002
_HANDOVER_SECONDS = 20


@lru_cache(maxsize=256)
def kernel(dtype: torch.dtype, how: Reduction) -> _core.Reduction:
    return _core.Reduction(str(dtype).removeprefix("torch."), *how, settings.kernels())


def _spans(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    return [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]


class SharedMemory:
    def __init__(self, group: _core.Communicator) -> None:
        self.native = group

    def allreduce(self, sources: Sequence[Tensor], targets: Sequence[Tensor], how: Reduction) -> None:
        operands = [(s.data_ptr(), t.data_ptr(), s.nbytes) for s, t in zip(sources, targets, strict=True)]
        self.native.allreduce(operands, kernel(sources[0].dtype, how))

    def reducescatter(self, sources: Sequence[Tensor], target: Tensor, how: Reduction) -> None:
        self.native.reducescatter(
            _spans(sources), target.data_ptr(), target.nbytes, kernel(target.dtype, how)
        )

    def broadcast(self, tensors: Sequence[Tensor], root: int) -> None:
        for tensor in tensors:
            self.native.broadcast(tensor.data_ptr(), tensor.nbytes, root)

    def allgather(self, source: Tensor, targets: Sequence[Tensor]) -> None:
        spans = _spans(targets)
        self.native.exchange([(source.data_ptr(), source.nbytes)], spans, max([size for _, size in spans]))

    def alltoall(self, sources: Sequence[Tensor], targets: Sequence[Tensor], longest: int) -> None:
        self.native.exchange(_spans(sources), _spans(targets), longest)


class HostMemory:
    """This rank's view of its host's segment."""

    def __init__(self, segment: _core.Segment, ranks: list[int], tick: Tick) -> None:
        self.log = _core.Log(segment)
        self._stage = _core.Stage(segment, lambda local_rank: tick(ranks[local_rank]))
        self._ranks = ranks
        self._groups: dict[tuple[int, ...], SharedMemory] = {}

    def transport(self, members: tuple[int, ...]) -> SharedMemory:
        if members not in self._groups:
            group = _core.Communicator(self._stage, [self._ranks.index(rank) for rank in members])
            self._groups[members] = SharedMemory(group)
        return self._groups[members]


def _create(ranks: int, cleanup: contextlib.ExitStack) -> str:
    """Make a segment and offer it on a socket. Neither has a file name, so a kill leaves nothing behind."""
    fd = memory_file("rondel")
    cleanup.callback(os.close, fd)
    os.posix_fallocate(fd, 0, _core.segment_bytes(ranks))  # fails now, and not with a bus error later
    name = f"rondel-{os.urandom(16).hex()}"
    cleanup.callback(wire.UnixListener(name, lambda channel: channel.send_last(b"", [fd])).close)
    return name


def _fetch(name: str, cleanup: contextlib.ExitStack) -> int:
    channel = cleanup.enter_context(contextlib.closing(wire.dial_unix(name)))
    if channel.receive(_HANDOVER_SECONDS) is None:
        raise TimeoutError("the host's first rank did not hand over its segment")
    return channel.descriptors[0]


def share(info: JobInfo, tick: Tick) -> tuple[HostMemory | None, list[str | None]]:
    """Collective. The first rank of each host makes a segment, and all its ranks map it.

    Returns this host's segment if every rank of the job succeeded, and each rank's error.
    """
    ranks = next(host for host in info.hosts if info.rank in host)
    host = name = obstacle = None
    with contextlib.ExitStack() as cleanup:
        try:
            if info.rank == ranks[0]:
                name = _create(len(ranks), cleanup)
        except (OSError, ValueError) as error:
            obstacle = f"could not create shared memory ({error})"
        offers = info.exchange("segment", [name, list(os.sched_getaffinity(0))], ranks)
        cores = {core for rank in ranks for core in offers[rank][1]}
        spin = _SPIN_SECONDS if len(cores) >= len(ranks) else 0
        try:
            if name := offers[ranks[0]][0]:
                segment = _core.Segment(_fetch(name, cleanup), ranks.index(info.rank), len(ranks), spin)
                host = HostMemory(segment, ranks, tick)
        except (OSError, RuntimeError) as error:
            obstacle = f"could not map shared memory ({error})"
        obstacles = info.exchange("mapped", obstacle)
    return None if any(obstacles) else host, obstacles
