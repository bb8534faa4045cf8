"""Joins the job, times each library on each workload, and collects the report."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import rondel.backend
from rondel.bench import timing
from rondel.bench.libraries import mpi_variants, torch_variants
from rondel.bench.workloads import Workload, aligned_size
from rondel.errors import StartError
from rondel.runtime import job
from rondel.transport.bandwidth import BUS_FACTORS


def gather(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Runner:
    """Collective to construct, as are its methods. `report` is what has been found so far."""

    def __init__(self, rounds: int, device: str = "cpu") -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise StartError("torch sees no GPU. Leave out --device cuda, or ask `rondel doctor` why.")
        torch.set_num_threads(1)
        dist.init_process_group("rondel")
        assert job.current
        info, everyone = job.current.info, job.current.group()
        self.rank, self.size, self.rounds, self.device = info.rank, info.size, rounds, device
        self.barrier = lambda: everyone.engine.run(everyone.call("bench", None))
        os.environ["GLOO_SOCKET_IFNAME"] = info.interface  # the network that rondel uses
        self.gloo = dist.new_group(backend="gloo")
        self.libraries = {"rondel": torch_variants(None), "Gloo": torch_variants(self.gloo)}
        self.report: dict[str, Any] = {
            "format": 1,
            "rondel": rondel.__version__,
            "torch": str(torch.__version__),
            "ranks": self.size,
            "hosts": len(info.hosts),
            "transport": job.current.routes.name,
            "interface": info.interface,
            "device": device,
            "absent": {},
            "collectives": [],
        }
        if device == "cuda":
            self._use_gpus()
        elif isinstance(mpi := mpi_variants(info), str):
            self.report["absent"]["MPI"] = mpi
        else:
            self.libraries[mpi[0]] = mpi[1]

    def _use_gpus(self) -> None:
        assert job.current
        torch.cuda.set_device(job.current.usual_gpu())
        dist.all_reduce(torch.zeros(1, device="cuda"))  # which chooses the route
        del self.libraries["Gloo"]
        if job.current.routes.nccl:
            self.report["transport"] = "NCCL"
            self.libraries["NCCL"] = torch_variants(dist.new_group(backend="nccl"))
        else:
            self.report["absent"]["NCCL"] = "the ranks share a GPU, or have been told to use Gloo"
        self.report["gpus"] = gather(torch.cuda.get_device_name())

    def measure(self, kind: str, sizes: Iterable[int], **external: Callable[[int], list[float]]) -> None:
        """`external` are libraries that run in other processes. Each times a given size."""
        for size in dict.fromkeys(aligned_size(kind, size, self.size) for size in sizes):
            self._measure(kind, size, external)

    def _measure(self, kind: str, size: int, external: dict[str, Callable[[int], list[float]]]) -> None:
        load = Workload(kind, size, self.rank, self.size, self.device)
        timers = {
            (name, index): load.timer(name, bind, self.barrier)
            for name, variants in self.libraries.items()
            for index, bind in enumerate(variants.get(kind, ()))
        }
        timers |= {(name, 0): partial(timer, size) for name, timer in external.items()}
        for name, seconds in timing.compare(timers, self.rounds, gather).items():
            speed = size / seconds / 1e9
            self.report["collectives"].append(
                {"collective": kind, "bytes": size, "library": name, "seconds": seconds}
                | {"algbw": speed, "busbw": speed * BUS_FACTORS[kind](self.size)}
            )

    def close(self) -> None:
        self.barrier()
        del self.libraries, self.gloo
        dist.destroy_process_group()
