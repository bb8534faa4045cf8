"""Joins the job, times each library on each workload, and collects the report."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import rondel.backend
from rondel.bench import libraries, timing
from rondel.bench.workloads import BUS_FACTORS, Workload, aligned_size
from rondel.runtime import job


def gather(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Runner:
    """Collective to construct, as are its methods. `report` is what has been found so far."""

    def __init__(self, rounds: int) -> None:
        torch.set_num_threads(1)
        dist.init_process_group("rondel")
        assert job.current
        info, everyone = job.current.info, job.current.group()
        self.rank, self.size, self.rounds = info.rank, info.size, rounds
        self.barrier = lambda: everyone.engine.run(everyone.call("bench", None))
        self.gloo = libraries.gloo_group(info)
        self.libraries = {
            "rondel": libraries.torch_variants(None),
            "Gloo": libraries.torch_variants(self.gloo),
        }
        # Libraries that run in other processes, by collective and name: each times a given size.
        self.external: dict[str, dict[str, Callable[[int], list[float]]]] = {}
        self.report: dict[str, Any] = {
            "format": 1,
            "rondel": rondel.__version__,
            "torch": str(torch.__version__),
            "ranks": self.size,
            "hosts": len(info.hosts),
            "transport": job.current.routes.name,
            "interface": info.interface,
            "absent": {},
            "collectives": [],
        }
        if isinstance(mpi := libraries.mpi_variants(info), str):
            self.report["absent"]["MPI"] = mpi
        else:
            self.libraries[mpi[0]] = mpi[1]

    def measure(self, kind: str, sizes: Iterable[int]) -> None:
        for size in dict.fromkeys(aligned_size(kind, size, self.size) for size in sizes):
            self._measure(Workload(kind, size, self.rank, self.size))

    def _measure(self, load: Workload) -> None:
        kind = load.kind
        timers = {
            (name, index): load.timer(name, bind, self.barrier)
            for name, variants in self.libraries.items()
            for index, bind in enumerate(variants.get(kind, ()))
        }
        timers |= {
            (name, 0): partial(timer, load.size) for name, timer in self.external.get(kind, {}).items()
        }
        for name, seconds in timing.compare(timers, self.rounds, gather).items():
            speed = load.size / seconds / 1e9
            self.report["collectives"].append(
                {"collective": kind, "bytes": load.size, "library": name, "seconds": seconds}
                | {"algbw": speed, "busbw": speed * BUS_FACTORS[kind](self.size)}
            )

    def close(self) -> None:
        self.barrier()
        del self.libraries, self.gloo
        dist.destroy_process_group()
