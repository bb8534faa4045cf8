"""A link on torch's NCCL, for ranks that each have a GPU of their own."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from rondel.bootstrap.rendezvous import JobInfo
from rondel.compat import distributed
from rondel.transport import polling
from rondel.transport.c10d import NEVER, JobStore, TorchLink
from rondel.transport.interface import Tick

ROUND_BYTES = 128 << 20
_FLUSH_SECONDS = 5
# Read when a group is built. After an error torch is to abort the communicator, but not end the process, and
# its threads are to keep away from the store.
_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
}


def obstacle(info: JobInfo, members: tuple[int, ...], device: torch.device, tick: Tick) -> str | None:
    """Collective among `members`: why they cannot use NCCL, if so."""
    gpu = identity(device) if dist.is_nccl_available() else None
    topic = f"gpus/{hash(members)}"
    while len(gpus := info.store.gather(topic, info.rank, len(members), gpu, 0.1)) < len(members):
        tick(None)
    owners: dict[str, int] = {}
    for rank, gpu in sorted(gpus.items()):
        if gpu is None:
            return f"the torch of rank {rank} has no NCCL."
        if owners.setdefault(gpu, rank) != rank:
            return (
                f"ranks {owners[gpu]} and {rank} share a GPU. For NCCL, give each rank its own, with "
                "torch.cuda.set_device(local_rank) or CUDA_VISIBLE_DEVICES."
            )
    return None


def identity(device: torch.device) -> str:
    """Whatever CUDA_VISIBLE_DEVICES calls it. To NCCL, a GPU under another NCCL_HOSTID is another GPU."""
    return f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID', '')}"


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


class Nccl(TorchLink):
    def __init__(self, info: JobInfo, members: tuple[int, ...], tick: Tick) -> None:
        if len(info.hosts) > 1:  # NCCL would guess by name; this one is known to reach the other hosts
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={info.interface}")
        store = JobStore(info.store, f"nccl/{hash(members)}/", tick)
        with _variables(_SETTINGS):
            group = distributed.nccl_group(store, members.index(info.rank), len(members), NEVER)
        super().__init__(group, store, tick)

    def _await(self, work: Any) -> None:
        polling.until(work.is_completed, self._tick)
        work.wait()
        # A kernel that was aborted ends like one that has finished.
        if (verdict := work.get_future_result()).done() and verdict.value():
            raise RuntimeError("NCCL reported an error. Set NCCL_DEBUG=WARN to see it.")

    def _stop(self) -> bool:
        if not self._unfinished:  # the last bytes may still be on their way, but shutdown can wait for peers
            flush = threading.Thread(target=self._group.shutdown, name="rondel-nccl", daemon=True)
            flush.start()
            flush.join(_FLUSH_SECONDS)
            if not flush.is_alive():
                return True
        self._group.abort()
        return False
