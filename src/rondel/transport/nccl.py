"""torch's ProcessGroupNCCL, for ranks that each have a GPU of their own. No call here waits for the GPU."""

import contextlib
import ctypes
import os
import queue
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rondel import settings
from rondel.bootstrap.rendezvous import JobInfo
from rondel.compat import nccl
from rondel.transport import packing
from rondel.transport.c10d import OPS, JobStore
from rondel.transport.interface import Finish, Reduction, Tick
from rondel.transport.packing import flat, raw
from rondel.transport.tiers import Tiers

ROUND_BYTES = 128 << 20
_CLOSE_SECONDS = 10
_WATCHDOG_LAG = 60  # seconds by which torch's timeout follows rondel's, whose error names ranks and lines
# Read when a group is built. torch's watchdog is to record each call's outcome and, a minute after an error,
# abort the communicator. It must not end the process, which may have recovered by then.
_SETTINGS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2", "TORCH_NCCL_BLOCKING_WAIT": "0"}
# These poll the store from torch's threads, so they are off unless the user has asked for them.
_DEFAULTS = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0", "TORCH_NCCL_PROPAGATE_ERROR": "0"}


def identity(device: torch.device) -> str | None:
    """Whatever CUDA_VISIBLE_DEVICES calls it. To NCCL, a GPU under another NCCL_HOSTID is another GPU."""
    if not dist.is_nccl_available():
        return None
    return f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID', '')}"


def obstacle(identities: Mapping[int, str | None]) -> str | None:
    """Why ranks with these GPUs cannot use NCCL, if so."""
    owners: dict[str, int] = {}
    for rank, gpu in sorted(identities.items()):
        if gpu is None:
            return f"the torch of rank {rank} has no NCCL."
        if owners.setdefault(gpu, rank) != rank:
            return (
                f"ranks {owners[gpu]} and {rank} share a GPU. For NCCL, give each rank its own, with "
                "torch.cuda.set_device(local_rank) or CUDA_VISIBLE_DEVICES."
            )
    return None


@contextlib.contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


class Communicator:
    """A Link whose `Finish` holds back only the current stream. `launched` is told of each of its calls."""

    def __init__(
        self, group: Any, store: JobStore, device: torch.device, launched: Callable[[dist.Work], None]
    ) -> None:
        self.group, self.device, self._launched = group, device, launched
        # Started now, since Python 3.12 starts no thread once the script has ended.
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._ending = threading.Thread(target=lambda: self._orders.get()(), name="rondel-nccl", daemon=True)
        self._ending.start()
        # The destructor joins torch's threads, which after an error, or in a forked child, may never end.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((group, store)))

    def set_timeout(self, seconds: float) -> None:
        nccl.set_timeout(self.group, timedelta(seconds=seconds + _WATCHDOG_LAG))

    def track(self, work: dist.Work) -> Finish:
        self._launched(work)
        return work.wait  # type: ignore[return-value]

    def reduce(self, array: Tensor, op: str) -> Finish:
        return self.track(self.group.allreduce([array], OPS[op]))

    def broadcast(self, array: Tensor, root: int) -> Finish:
        return self.track(self.group.broadcast(array, root))

    def exchange(self, outbox: Tensor, sent: list[int], inbox: Tensor, due: list[int]) -> Finish:
        return self.track(self.group.alltoall_base(inbox, outbox, due, sent))

    def close(self, flush: bool = False) -> threading.Thread:
        """Begin to abort, or with `flush` to shut down, which lets a finished call's last bytes leave.

        Only the first of these happens: a shutdown that waits for a dead peer holds a lock that abort needs.
        """
        if self._orders.empty():
            self._orders.put(self.group.shutdown if flush else self.group.abort)
        return self._ending


class Communicators:
    """All that a rank has in one job."""

    def __init__(self, info: JobInfo, tick: Tick, launched: Callable[[dist.Work], None]) -> None:
        self._info, self._tick, self._launched = info, tick, launched
        self._open: dict[Hashable, Communicator] = {}
        self._made: dict[Hashable, int] = {}
        self.connecting = False

    def __bool__(self) -> bool:
        return bool(self._open)

    def open(
        self,
        key: Hashable,
        members: tuple[int, ...],
        device: torch.device,
        timeout: float | None = None,
        options: Any = None,
    ) -> Communicator:
        """Collective among `members`, who must all be known to come: NCCL's start cannot be interrupted."""
        info = self._info
        if len(info.hosts) > 1:  # NCCL would guess by name; this one is known to reach the other hosts
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={info.interface}")
        self._made[members] = number = self._made.get(members, 0) + 1
        store = JobStore(info.store, f"nccl/{hash(members)}/{number}/", self._tick)
        with _variables({name: os.environ.get(name, off) for name, off in _DEFAULTS.items()} | _SETTINGS):
            group = nccl.group(store, members, info.rank, f"rondel {len(self._open)}", options)
        communicator = self._open[key] = Communicator(group, store, device, self._launched)
        communicator.set_timeout(timeout or settings.nccl_timeout())
        self.connecting = True
        try:
            nccl.connect(group, device)
        finally:
            self.connecting = False
        return communicator

    def abort(self) -> None:
        """Ends their kernels, with whatever they have written so far. Any thread may call this."""
        for communicator in self._open.copy().values():
            communicator.close()

    def close(self, flush: bool, key: Hashable = None) -> None:
        """One, or all. They end side by side, since each may wait until the others' kernels have ended."""
        chosen = [each for each in self._open.copy() if key in (None, each)]
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in [self._open.pop(each).close(flush) for each in chosen]:
            thread.join(max(0, deadline - time.monotonic()))


def _whole(parts: Sequence[Tensor]) -> Tensor | None:
    """The flat tensor of which these are the equal slices, if there is one."""
    first, storage = parts[0], parts[0].untyped_storage().data_ptr()
    for index, part in enumerate(parts):
        found = part.untyped_storage().data_ptr(), part.data_ptr(), part.nbytes
        if found != (storage, first.data_ptr() + index * first.nbytes, first.nbytes):
            return None
    return flat(first).as_strided((first.numel() * len(parts),), (1,))


class Native(Tiers):
    """Uses NCCL's own collective wherever there is one, so 16-bit sums are rounded as NCCL rounds them."""

    def __init__(self, size: int, me: int, communicator: Communicator) -> None:
        super().__init__([[index] for index in range(size)], me, None, lambda _: communicator, ROUND_BYTES)
        self._size, self._communicator = size, communicator

    def _operation(self, tensor: Tensor, how: Reduction) -> Any:
        if not tensor.is_floating_point():
            return None
        # AVG scales first, so that an average of 16-bit numbers does not overflow.
        known = {Reduction("sum", divisor=self._size): dist.ReduceOp.AVG, Reduction("sum"): dist.ReduceOp.SUM}
        return known.get(how)

    @torch.inference_mode()
    def allreduce(self, sources: Sequence[Tensor], targets: Sequence[Tensor], how: Reduction) -> None:
        if sources[0].itemsize > 2 or (op := self._operation(sources[0], how)) is None:
            return super().allreduce(sources, targets, how)  # which leaves wider sums to NCCL already
        for pieces, places in packing.batches([*map(flat, sources)], [*map(flat, targets)], ROUND_BYTES // 2):
            total = packing.join(pieces)
            if len(places) == 1:
                total = places[0] if places[0].data_ptr() == total.data_ptr() else places[0].copy_(total)
            self._communicator.track(self._communicator.group.allreduce([total], op))()
            packing.spread(total, places)

    @torch.inference_mode()
    def reducescatter(self, sources: Sequence[Tensor], target: Tensor, how: Reduction) -> None:
        even = all(source.numel() == target.numel() for source in sources)
        if not even or (op := self._operation(target, how)) is None:
            return super().reducescatter(sources, target, how)
        whole = _whole(sources)
        array = packing.join([*map(flat, sources)]) if whole is None else whole
        group, options = self._communicator.group, nccl.options(dist.ReduceScatterOptions, op)
        self._communicator.track(nccl.reduce_scatter_single(group, flat(target), array, options))()

    @torch.inference_mode()
    def allgather(self, source: Tensor, targets: Sequence[Tensor]) -> None:
        group, whole = self._communicator.group, _whole(targets)
        if whole is None:
            work = group.allgather([[*map(raw, targets)]], [raw(source)])
        else:
            work = nccl.all_gather_single(group, raw(whole), raw(source))
        self._communicator.track(work)()
