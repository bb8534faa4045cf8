"""The transport on torch's Gloo: TCP between any ranks."""

import contextlib
import ctypes
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rondel import settings
from rondel.rendezvous import Meeting
from rondel.transport import packing
from rondel.transport.interface import Reduction, Tick
from rondel.transport.packing import flat, raw

_OPS = {
    "sum": dist.ReduceOp.SUM,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "product": dist.ReduceOp.PRODUCT,
}
_TICK = timedelta(seconds=0.1)
_NEVER = timedelta(days=20)  # the job's health checks end a wait, and can say why


class JobStore(dist.Store):
    """The job's store as torch's engines expect one."""

    def __init__(self, meeting: Meeting, prefix: str, tick: Tick) -> None:
        super().__init__()
        self._store, self._prefix, self._tick = meeting.store, prefix, tick

    def set(self, key: str, value: Any) -> None:
        self._store.set(self._prefix + key, (value.encode() if isinstance(value, str) else value).hex())

    def get(self, key: str) -> bytes:
        while not (found := self._store.get([self._prefix + key], _TICK.total_seconds())):
            self._tick(None)
        return bytes.fromhex(*found.values())

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return len(self._store.get([self._prefix + key for key in keys])) == len(keys)


class Gloo:
    def __init__(self, meeting: Meeting, members: tuple[int, ...], tick: Tick) -> None:
        self._me, self._tick = members.index(meeting.rank), tick
        self._store = JobStore(meeting, f"gloo/{hash(members)}/", tick)
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=meeting.address)]
        options._timeout = timedelta(seconds=settings.start_timeout())
        options._threads = 1
        self._group: Any = dist.ProcessGroupGloo(self._store, self._me, len(members), options)  # type: ignore[call-arg,arg-type]
        self._group._set_default_timeout(_NEVER)

    def _finish(self, work: Any) -> None:
        try:
            while not work.is_completed():
                with contextlib.suppress(RuntimeError):  # a timeout; the last wait raises any other error
                    work.wait(_TICK)
                if not work.is_completed():
                    self._tick(None)
        except BaseException:
            # Gloo cannot abort a call, and its destructor would wait for this one.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))
            raise
        work.wait()

    def _reduce(self, array: Tensor, op: str) -> None:
        self._finish(self._group.allreduce([array], _OPS[op]))

    def allreduce(self, sources: Sequence[Tensor], targets: Sequence[Tensor], how: Reduction) -> None:
        packing.allreduce(sources, targets, how, self._reduce)

    @torch.inference_mode()
    def reducescatter(self, sources: Sequence[Tensor], target: Tensor, how: Reduction) -> None:
        targets = [torch.empty_like(source) for source in sources]
        self.allreduce(sources, targets, how)
        flat(target).copy_(flat(targets[self._me]))

    def broadcast(self, tensors: Sequence[Tensor], root: int) -> None:
        for tensor in tensors:
            if tensor.numel():
                self._finish(self._group.broadcast(raw(tensor), root))

    @torch.inference_mode()
    def allgather(self, source: Tensor, targets: Sequence[Tensor]) -> None:
        if longest := max(target.nbytes for target in targets):
            rows = torch.zeros(len(targets), longest, dtype=torch.uint8)
            rows[self._me, : source.nbytes] = raw(source)
            self._finish(self._group.allgather([list(rows)], [rows[self._me].clone()]))
            for target, row in zip(targets, rows, strict=True):
                raw(target).copy_(row[: target.nbytes])

    @torch.inference_mode()
    def alltoall(self, sources: Sequence[Tensor], targets: Sequence[Tensor], longest: int) -> None:
        sent, due = [source.nbytes for source in sources], [target.nbytes for target in targets]
        received = torch.empty(sum(due), dtype=torch.uint8)
        self._finish(self._group.alltoall_base(received, torch.cat([*map(raw, sources)]), due, sent))
        for target, part in zip(targets, received.split(due), strict=True):
            raw(target).copy_(part)
