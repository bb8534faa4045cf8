"""How the loaders of a job's ranks talk to each other."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch.distributed as dist

from rondel.bootstrap import placement


class Peers(NamedTuple):
    job: object  # another object after each elastic reset
    gather: Callable[[Any, str], list[Any]]


def find_peers(rank: int, size: int) -> Peers | None:
    """None if the loader is alone, or has been given another rank and world size than the job's."""
    if size == 1:
        return None
    if (job := placement.joined) and (job.rank, job.size) == (rank, size):
        return Peers(job, placement.gather_objects)
    started = dist.is_available() and dist.is_initialized()
    if started and (dist.get_rank(), dist.get_world_size()) == (rank, size):
        return Peers(dist.group.WORLD, _gather_on_gloo)
    return None


@lru_cache(1)
def _gloo_group(_world: object) -> Any:
    """A group of the loaders' own. On NCCL, each exchange would make the CPU wait for the GPU."""
    return dist.new_group(backend="gloo")


def _gather_on_gloo(value: Any, _name: str) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, _gloo_group(dist.group.WORLD))
    return values
