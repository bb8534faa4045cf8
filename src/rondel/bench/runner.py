"""The job in which the contenders meet."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import rondel.backend
from rondel.bench import contenders, timing
from rondel.bench.workloads import BUS_FACTORS, Workload, fitted
from rondel.runtime import job


def gather(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Arena:
    """Collective to construct, as are its methods. `report` is what has been found so far."""

    def __init__(self, rounds: int) -> None:
        torch.set_num_threads(1)
        dist.init_process_group("rondel")
        assert job.current
        info, everyone = job.current.info, job.current.group()
        self.rank, self.size, self.rounds = info.rank, info.size, rounds
        self.barrier = lambda: everyone.engine.run(everyone.call("bench", None))
        self.gloo = contenders.gloo_group(info)
        self.ways = {"rondel": contenders.on_torch(None), "Gloo": contenders.on_torch(self.gloo)}
        # By collective and name, those who take their turns in other processes, given a size.
        self.guests: dict[str, dict[str, Callable[[int], list[float]]]] = {}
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
        if isinstance(mpi := contenders.on_mpi(info), str):
            self.report["absent"]["MPI"] = mpi
        else:
            self.ways[mpi[0]] = mpi[1]

    def measure(self, kind: str, sizes: Iterable[int]) -> None:
        for size in dict.fromkeys(fitted(kind, size, self.size) for size in sizes):
            self._measure(Workload(kind, size, self.rank, self.size))

    def _measure(self, load: Workload) -> None:
        kind = load.kind
        turns = {
            (name, index): load.turn(name, bind, self.barrier)
            for name, ways in self.ways.items()
            for index, bind in enumerate(ways.get(kind, ()))
        }
        turns |= {(name, 0): partial(turn, load.size) for name, turn in self.guests.get(kind, {}).items()}
        for name, seconds in timing.compare(turns, self.rounds, gather).items():
            speed = load.size / seconds / 1e9
            self.report["collectives"].append(
                {"collective": kind, "bytes": load.size, "library": name, "seconds": seconds}
                | {"algbw": speed, "busbw": speed * BUS_FACTORS[kind](self.size)}
            )

    def close(self) -> None:
        self.barrier()
        del self.ways, self.gloo
        dist.destroy_process_group()
