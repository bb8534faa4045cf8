"""A link on torch's Gloo: TCP between any ranks."""

import contextlib
import functools
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rondel import settings
from rondel.bootstrap.rendezvous import JobInfo
from rondel.compat import distributed
from rondel.transport.c10d import NEVER, TICK, JobStore, TorchLink
from rondel.transport.interface import Finish, Tick
from rondel.transport.packing import join

_DIRECT_BYTES = 512 << 10
# Unlike torch.sum, these give the same bits whatever the CPU and its number of threads.
_PAIRWISE: dict[str, Any] = {
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "product": torch.mul,
}


@contextlib.contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Threads that start within this do not take a core from a running thread when they wake.

    Gloo's socket thread spins while another thread holds a connection. If it has just taken the core from
    that very thread, it does so for a whole time slice, which doubles an allreduce on a rank with one core.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a sandbox may forbid it; the threads are then as torch's own
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


class Gloo(TorchLink):
    def __init__(self, info: JobInfo, members: tuple[int, ...], tick: Tick) -> None:
        store = JobStore(info.store, f"gloo/{hash(members)}/", tick)
        with _batch_scheduling():
            device = dist.ProcessGroupGloo.create_device(hostname=info.address)
        connect = timedelta(seconds=settings.start_timeout())
        group = distributed.gloo_group(store, members.index(info.rank), len(members), device, connect, NEVER)
        super().__init__(group, store, tick)

    def reduce(self, array: Tensor, op: str) -> Finish:
        others, me = self._group.size() - 1, self._group.rank()
        if not 0 < array.nbytes * others <= _DIRECT_BYTES:
            return super().reduce(array, op)
        # Gloo's ring takes two steps for each member. Sending all to all takes one.
        outbox, counts = join([array] * others), [array.numel()] * others
        counts.insert(me, 0)
        inbox = torch.empty_like(outbox)
        wait = self.exchange(outbox, counts, inbox, counts)

        def finish() -> None:
            wait()
            rows = [*inbox.tensor_split(others)] if others > 1 else [inbox]
            rows.insert(me, array)
            _PAIRWISE[op](functools.reduce(_PAIRWISE[op], rows[:-1]), rows[-1], out=array)

        return finish

    def _await(self, work: Any) -> None:
        while not work.is_completed():
            with contextlib.suppress(RuntimeError):  # a timeout; the last wait raises any other error
                work.wait(TICK)
            if not work.is_completed():
                self._tick(None)
        work.wait()

    def _stop(self) -> bool:
        # Gloo's abort() wakes nothing, but a receive that times out closes all connections of the group.
        for peer in range(self._group.size() if self._unfinished else 0):
            if peer != self._group.rank():
                with contextlib.suppress(RuntimeError):
                    self._group.recv([torch.empty(1, device="cpu")], peer, 0).wait(timedelta(milliseconds=1))
        for work in self._unfinished:
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(seconds=2))
        return all(work.is_completed() for work in self._unfinished)
