"""Collectives between hosts on MPI, through mpi4py, which reaches RDMA networks.

MPI sees only buffers of this module's own, which forked children do not inherit. So no page that a loader
worker may touch is ever pinned, and an abandoned call, which MPI cannot cancel, overwrites no tensor.
"""

import mmap
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rondel.transport import mpi_exit, polling
from rondel.transport.interface import Finish, Tick
from rondel.transport.packing import raw

_OPS = {"sum": "SUM", "min": "MIN", "max": "MAX", "product": "PROD"}
_spare: list[Tensor] = []


def _borrow(size: int) -> Tensor:
    if _spare and len(buffer := _spare.pop()) >= size:
        return buffer
    memory = mmap.mmap(-1, 1 << max(16, (size - 1).bit_length()), mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_DONTFORK)
    with torch.inference_mode(False):  # it is used again, perhaps outside inference mode
        return torch.frombuffer(memory, dtype=torch.uint8)


def communicator(parent: Any, ranks: list[int]) -> Any:
    """Collective among `ranks` of `parent` only."""
    from mpi4py import MPI

    comm = parent.Create_group(parent.group.Incl(ranks))
    comm.Set_errhandler(MPI.ERRORS_RETURN)
    return comm


class Mpi:
    def __init__(self, comm: Any, tick: Tick) -> None:
        self._comm, self._tick = comm, tick
        self._unfinished: list[tuple[Any, Tensor]] = []

    def reduce(self, array: Tensor, op: str) -> Finish:
        from mpi4py import MPI

        buffer = _borrow(array.nbytes)
        copy = buffer[: array.nbytes].view(array.dtype).copy_(array)
        request = self._comm.Iallreduce(MPI.IN_PLACE, copy.numpy(), getattr(MPI, _OPS[op]))
        return self._track(request, buffer, raw(array))

    def broadcast(self, array: Tensor, root: int) -> Finish:
        buffer, sending = _borrow(len(array)), root == self._comm.rank
        copy = buffer[: len(array)].copy_(array) if sending else buffer[: len(array)]
        return self._track(self._comm.Ibcast(copy.numpy(), root), buffer, array[:0] if sending else array)

    def exchange(self, outbox: Tensor, sent: list[int], inbox: Tensor, due: list[int]) -> Finish:
        start = len(inbox) + 64  # MPI refuses two buffers at one address, even empty ones
        buffer = _borrow(start + len(outbox))
        buffer[start : start + len(outbox)] = outbox
        memory = buffer.numpy()
        request = self._comm.Ialltoallv(
            [memory[start:], (sent, [0, *accumulate(sent[:-1])])],
            [memory[:start], (due, [0, *accumulate(due[:-1])])],
        )
        return self._track(request, buffer, inbox)

    def _track(self, request: Any, buffer: Tensor, result: Tensor) -> Finish:
        self._unfinished.append((request, buffer))

        def finish() -> None:
            polling.until(request.Test, self._tick)
            result.copy_(buffer[: len(result)])
            _spare.append(self._unfinished.pop(0)[1])

        return finish

    def close(self) -> None:
        mpi_exit.abandoned.extend(self._unfinished)
        if self._comm and not mpi_exit.abandoned:
            self._comm.Free()
        self._comm, self._unfinished = None, []
