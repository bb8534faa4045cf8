"""Collects the facts about one rank and its host, as JSON values."""

import glob
import importlib.metadata
import importlib.util
import os
import platform
import re
import resource
from pathlib import Path
from typing import Any

import rondel
from rondel.bootstrap.rendezvous import JobInfo
from rondel.system import machine, network

_VISIBLE = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


def of_rank(info: JobInfo) -> dict[str, Any]:
    """Binding, limits and visible GPUs, which a launcher may set differently for each rank."""
    gpus, error = [], None
    try:
        import torch

        for index in range(torch.cuda.device_count()):
            card = torch.cuda.get_device_properties(index)
            gpus.append({"name": card.name, "uuid": str(card.uuid), "bytes": card.total_memory})
    except Exception as raised:  # a broken installation fails in any way, and that is a finding
        error = f"{type(raised).__name__}: {raised}"
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return {
        "rank": info.rank,
        "cpus": sorted(os.sched_getaffinity(0)),
        "cores": sum(map(len, machine.numa_nodes())),
        "memlock_bytes": None if locked == resource.RLIM_INFINITY else locked,
        "gpus": gpus,
        "cuda_visible_devices": next((os.environ[name] for name in _VISIBLE if name in os.environ), None),
        "torch_error": error,
    }


def of_host(info: JobInfo) -> dict[str, Any]:
    present = network.interfaces()
    nodes = machine.numa_nodes(range(os.cpu_count() or 1))
    model = re.search(r"^model name\s*: (.*)", machine.read(Path("/proc/cpuinfo")), re.MULTILINE)
    return {
        "name": info.host_names[info.rank],
        "versions": {
            "rondel": rondel.__version__,
            "python": platform.python_version(),
            "torch": _installed("torch"),
            "mpi4py": _installed("mpi4py"),
            "kernel": platform.release(),
        },
        "native_core": importlib.util.find_spec("rondel._core") is not None,
        "cpu": model[1] if model else platform.machine(),
        "cores": sum(map(len, nodes)),
        "numa_nodes": len(nodes),
        "gpu_devices": len(glob.glob("/dev/nvidia[0-9]*") or glob.glob("/dev/kfd")),  # ROCm has one for all
        "interfaces": [{**each._asdict(), "in_use": each.address == info.address} for each in present],
        "infiniband": [port._asdict() for port in network.infiniband_ports()],
        "verbs_devices": len(glob.glob("/dev/infiniband/uverbs*")),
    }


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
