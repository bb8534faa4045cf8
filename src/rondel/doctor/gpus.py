"""Tries an allreduce on the GPUs, through rondel and through plain NCCL, and reads NCCL's log of it."""

import os
import re
import statistics
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import rondel.backend  # noqa: F401
from rondel.errors import HorovodInternalError
from rondel.runtime import job
from rondel.transport.bandwidth import BUS_FACTORS

BYTES = 64 << 20
_ROUNDS = 5
_TIMEOUT = timedelta(seconds=60)


def network(log: str) -> str | None:
    """What NCCL uses between hosts: "IB" (RoCE too), "Socket", or the name of a plug-in."""
    found = re.search(r"Using network (.+?)\s*$", log, re.MULTILINE)
    return found[1] if found else None


def _bus_bandwidth(group: Any, device: torch.device) -> float:
    """In GB/s."""
    size, times = dist.get_world_size(), []
    for _ in range(1 + _ROUNDS):
        array = torch.ones(BYTES // 4, device=device)
        dist.barrier()
        torch.cuda.synchronize()
        start = time.perf_counter()
        dist.all_reduce(array, group=group)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        if not (array == size).all():
            raise HorovodInternalError("the sum is wrong")
    return BYTES / statistics.median(times[1:]) / 1e9 * BUS_FACTORS["allreduce"](size)


def try_allreduce() -> dict[str, Any]:
    """Collective, within a job."""
    assert job.current
    device = job.current.usual_gpu()
    card = torch.cuda.get_device_properties(device)
    found: dict[str, Any] = {"rank": job.current.rank, "index": device.index, "name": card.name}
    found |= {"uuid": str(card.uuid), "nccl": False, "network": None, "busbw": {}, "error": None}
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "nccl")
        # NCCL reads these once, at its first use in the process.
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE=str(log))
        try:
            torch.cuda.set_device(device)
            dist.init_process_group("rondel", timeout=_TIMEOUT)
            found["busbw"]["rondel"] = _bus_bandwidth(None, device)
            found["nccl"] = bool(job.current.routes.nccl)
            if found["nccl"]:
                plain = dist.new_group(backend="nccl", timeout=_TIMEOUT)
                found["busbw"]["NCCL"] = _bus_bandwidth(plain, device)
        except RuntimeError as error:  # rondel's, CUDA's or NCCL's
            found["error"] = str(error)
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
        found["network"] = network(log.read_text(errors="replace")) if log.exists() else None
    return found
