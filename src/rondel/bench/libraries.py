"""How each library does each collective, through its public Python calls."""

import copy
import dataclasses
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from rondel import settings
from rondel.bench.workloads import Bind, partner
from rondel.bootstrap import placement
from rondel.bootstrap.rendezvous import JobInfo
from rondel.transport import mpi_start

Variants = dict[str, list[Bind]]  # by collective; the fastest is reported


def _pairing(rank: int, ranks: int, send: Any, recv: Any) -> tuple[Any, int]:
    """What this rank calls in a send/recv, and with whom."""
    other = partner(rank, ranks)
    if other == rank:
        return lambda *_: None, other
    return send if rank < other else recv, other


def torch_variants(group: Any) -> Variants:
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    move, other = _pairing(dist.get_rank(), dist.get_world_size(), dist.send, dist.recv)
    return {
        "allreduce": [lambda _, target: partial(dist.all_reduce, target, group=group)],
        "broadcast": [lambda _, target: partial(dist.broadcast, target, 0, group)],
        "allgather": [lambda source, target: partial(gather, target, source, group)],
        "reducescatter": [lambda source, target: partial(scatter, target, source, group=group)],
        "alltoall": [lambda source, target: partial(dist.all_to_all_single, target, source, group=group)],
        "send/recv": [lambda _, target: partial(move, target, other, group)],
    }


def mpi_variants(info: JobInfo) -> tuple[str, Variants] | str:
    """Collective. The library's name and its variants, or why it is absent."""
    if info.launcher not in placement.MPI_LAUNCHERS and settings.transport() != "mpi":
        return "start the job with mpirun or `rondel run --mpi` to include it"
    store = copy.copy(info.store)
    store.prefix += "bench/"
    world, obstacles = mpi_start.start(dataclasses.replace(info, store=store))
    if not world:
        return next(filter(None, obstacles))
    from mpi4py import MPI

    def buffer(tensor: Tensor) -> list[Any]:
        return [tensor.numpy(), MPI.FLOAT]

    def out_of_place(call: Any) -> Bind:
        return lambda source, target: partial(call, buffer(source), buffer(target))

    comm = world.comm
    move, other = _pairing(comm.rank, comm.size, comm.Send, comm.Recv)
    return MPI.get_vendor()[0], {
        "allreduce": [lambda _, target: partial(comm.Allreduce, MPI.IN_PLACE, buffer(target))],
        "broadcast": [lambda _, target: partial(comm.Bcast, buffer(target), 0)],
        "allgather": [lambda _, target: partial(comm.Allgather, MPI.IN_PLACE, buffer(target))],
        "reducescatter": [out_of_place(comm.Reduce_scatter_block), out_of_place(comm.Reduce_scatter)],
        "alltoall": [out_of_place(comm.Alltoall)],
        "send/recv": [lambda _, target: partial(move, buffer(target), other)],
    }
