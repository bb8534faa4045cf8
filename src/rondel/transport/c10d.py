"""The store and the operations as torch's own engines, Gloo and NCCL, take them; the base of Gloo's links."""

import ctypes
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from rondel.net.store import Store
from rondel.transport.interface import Finish, Tick

TICK = timedelta(seconds=0.1)
NEVER = timedelta(days=20)  # the job's health checks end a wait, and can say why
OPS = {
    "sum": dist.ReduceOp.SUM,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "product": dist.ReduceOp.PRODUCT,
}


class JobStore(dist.Store):
    """The job's store as torch's engines expect one."""

    def __init__(self, store: Store, prefix: str, tick: Tick) -> None:
        super().__init__()
        self._store, self._prefix, self._tick = store, prefix, tick

    def set(self, key: str, value: Any) -> None:
        self._store.set(self._prefix + key, (value.encode() if isinstance(value, str) else value).hex())

    def get(self, key: str) -> bytes:
        while not (found := self._store.get([self._prefix + key], TICK.total_seconds())):
            self._tick(None)
        return bytes.fromhex(*found.values())

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return len(self._store.get([self._prefix + key for key in keys])) == len(keys)


class TorchLink:
    def __init__(self, group: Any, store: JobStore, tick: Tick) -> None:
        self._group, self._store, self._tick = group, store, tick
        self._unfinished: list[Any] = []
        # Only `close` may run the destructor. It waits for unfinished calls, and in a forked child for ever.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))

    def reduce(self, array: Tensor, op: str) -> Finish:
        return self._track(self._group.allreduce([array], OPS[op]))

    def broadcast(self, array: Tensor, root: int) -> Finish:
        return self._track(self._group.broadcast(array, root))

    def exchange(self, outbox: Tensor, sent: list[int], inbox: Tensor, due: list[int]) -> Finish:
        return self._track(self._group.alltoall_base(inbox, outbox, due, sent))

    def _track(self, work: Any) -> Finish:
        self._unfinished.append(work)
        return self._finish

    def _finish(self) -> None:
        self._await(self._unfinished[0])
        del self._unfinished[0]

    def close(self) -> None:
        if self._group is not None:
            if self._stop():
                ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._group))
            else:  # the engine's threads must not be the ones to free tensors while Python ends
                ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._unfinished, self._store)))
            self._group, self._unfinished = None, []

    def _await(self, work: Any) -> None:
        raise NotImplementedError

    def _stop(self) -> bool:
        """End all calls. Returns whether that worked."""
        raise NotImplementedError
