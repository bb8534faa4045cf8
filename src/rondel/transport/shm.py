"""Shared memory among the ranks of one host: setting it up, and the transport on top of the native core."""

import array
import contextlib
import os
import socket
import threading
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
    def __init__(self, group: _core.Group, me: int, size: int) -> None:
        self.native = group
        self._me = me
        self._size = size

    def allreduce(self, sources: Sequence[Tensor], targets: Sequence[Tensor], how: Reduction) -> None:
        operands = [(s.data_ptr(), t.data_ptr(), s.nbytes) for s, t in zip(sources, targets, strict=True)]
        self.native.allreduce(operands, kernel(sources[0].dtype, how))

    def reducescatter(self, sources: Sequence[Tensor], target: Tensor, how: Reduction) -> None:
        self.native.reducescatter(
            _spans(sources), target.data_ptr(), target.nbytes, kernel(target.dtype, how)
        )

    def broadcast(self, tensors: Sequence[Tensor], root: int) -> None:
        targets = [(0, 0)] * self._size
        for tensor in tensors:
            targets[root] = (tensor.data_ptr(), tensor.nbytes)
            self.native.exchange([targets[self._me]], targets, tensor.nbytes)

    def allgather(self, source: Tensor, targets: Sequence[Tensor]) -> None:
        spans = _spans(targets)
        self.native.exchange([(source.data_ptr(), source.nbytes)], spans, max([size for _, size in spans]))

    def alltoall(self, sources: Sequence[Tensor], targets: Sequence[Tensor], longest: int) -> None:
        self.native.exchange(_spans(sources), _spans(targets), longest)


class HostMemory:
    """This rank's view of its host's segment."""

    def __init__(self, segment: _core.Segment, ranks: list[int], rank: int, tick: Tick) -> None:
        self.log = _core.Log(segment)
        self._stage = _core.Stage(segment, lambda seat: tick(ranks[seat]))
        self._ranks = ranks
        self._rank = rank
        self._groups: dict[tuple[int, ...], SharedMemory] = {}

    def transport(self, members: tuple[int, ...]) -> SharedMemory:
        if members not in self._groups:
            group = _core.Group(self._stage, [self._ranks.index(rank) for rank in members])
            self._groups[members] = SharedMemory(group, members.index(self._rank), len(members))
        return self._groups[members]


def _hand_out(listener: socket.socket, fd: int) -> None:
    with contextlib.suppress(OSError):  # closed
        while True:
            peer, _ = listener.accept()
            with peer, contextlib.suppress(OSError):
                if wire.same_user(peer):
                    socket.send_fds(peer, [b"."], [fd])


def _create(ranks: int, cleanup: contextlib.ExitStack) -> str:
    """Make a segment and offer it on a socket. Neither has a file name, so a kill leaves nothing behind."""
    fd = memory_file("rondel")
    cleanup.callback(os.close, fd)
    os.posix_fallocate(fd, 0, _core.segment_bytes(ranks))  # fails now, and not with a bus error later
    name = f"\0rondel-{os.urandom(16).hex()}"
    listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(name)
    listener.listen(ranks)
    cleanup.callback(listener.shutdown, socket.SHUT_RDWR)
    threading.Thread(target=_hand_out, args=(listener, fd), name="rondel-segment", daemon=True).start()
    return name


def _fetch(name: str, cleanup: contextlib.ExitStack) -> int:
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(name)
        sock.settimeout(_HANDOVER_SECONDS)
        _, data, _, _ = sock.recvmsg(1, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
    if not data:
        raise OSError("the host's first rank did not hand over its segment")
    fd = array.array("i", data[0][2])[0]
    cleanup.callback(os.close, fd)
    return fd


def share(info: JobInfo, tick: Tick) -> tuple[HostMemory | None, list[str | None]]:
    """Collective. Ranks prove that they share memory by mapping it, then vote.

    Returns the segment if every rank has its own, and what stood in each rank's way.
    """
    ranks = next(host for host in info.hosts if info.rank in host)
    host = name = obstacle = None
    with contextlib.ExitStack() as cleanup:
        try:
            if info.rank == ranks[0]:
                name = _create(len(ranks), cleanup)
        except (OSError, ValueError) as error:
            obstacle = f"could not create shared memory ({error})"
        cards = info.exchange("segment", [name, sorted(os.sched_getaffinity(0))])
        cores = {core for rank in ranks for core in cards[rank][1]}
        spin = _SPIN_SECONDS if len(cores) >= len(ranks) else 0
        try:
            if name := cards[ranks[0]][0]:
                segment = _core.Segment(_fetch(name, cleanup), ranks.index(info.rank), len(ranks), spin)
                host = HostMemory(segment, ranks, info.rank, tick)
        except (OSError, RuntimeError) as error:
            obstacle = f"could not map shared memory ({error})"
        obstacles = info.exchange("mapped", obstacle)
    return None if any(obstacles) else host, obstacles
