"""The list of all collectives, taken from the two doors themselves, and a way to make each among two ranks.

A recipe takes the rank and a flat tensor of an even length, and returns the result. A collective that has no
recipe fails every test that is generated from the list.
"""

import inspect

import torch
import torch.distributed as dist

import horovod.torch as hvd
from rondel.backend.process_group import ProcessGroupRondel
from rondel.torch import functions, ops


def _public(names):
    found = {function.__name__: function for name, function in names.items() if inspect.isfunction(function)}
    return {name: function for name, function in found.items() if not name.startswith("_")}


COLLECTIVES = [
    ("horovod", name)
    for module in (ops, functions)
    for name, function in _public(vars(module)).items()
    if function.__module__ == module.__name__
] + [
    ("backend", name)
    for name, method in _public(vars(ProcessGroupRondel)).items()
    if method.__annotations__["return"] is dist.Work and name != "end_coalescing"  # which starts no call
]


def _sparse(x):
    return torch.sparse_coo_tensor(x.new_zeros(1, len(x), dtype=torch.int64), x, [1], device="cpu")


def _optimizer_state(x):
    optimizer = torch.optim.SGD([x], 1, 0.5)
    optimizer.state[x]["momentum_buffer"] = x.clone()
    hvd.broadcast_optimizer_state(optimizer, 0)
    return optimizer.state[x]["momentum_buffer"]


def _horovod(name, rank, x):
    if special := {
        "barrier": hvd.barrier,
        "join": lambda: hvd.join() in (0, 1),
        "sparse_allreduce_async": lambda: hvd.sparse_allreduce_async(_sparse(x), None, hvd.Sum)().to_dense(),
        "broadcast_object": lambda: hvd.broadcast_object(x),
        "allgather_object": lambda: hvd.allgather_object(x),
        "broadcast_parameters": lambda: (hvd.broadcast_parameters([x, x.clone()], 0), x),
        "broadcast_optimizer_state": lambda: _optimizer_state(x),
    }.get(name):
        return special()
    extra = {"broadcast": [0], "alltoall": [[len(x) // 2] * 2]}.get(name.partition("_")[0], [])
    result = getattr(hvd, name)([x, x + 1] if name.startswith("grouped") else x, *extra)
    return hvd.synchronize(result) if "async" in name else result


def _backend(name, rank, x):
    world, half, double = dist.group.WORLD, x.new_zeros(len(x) // 2), x.new_zeros(2 * len(x))
    halves, wholes, gathers = [*x.chunk(2)], [*double.chunk(2)], {"gather_list": [*double.chunk(2)]}
    work = {
        "allreduce": lambda: dist.all_reduce(x),
        "reduce": lambda: dist.reduce(x, 0),
        "broadcast": lambda: dist.broadcast(x, 0),
        "allgather": lambda: dist.all_gather(wholes, x),
        "allgather_coalesced": lambda: world.allgather_coalesced([[whole] for whole in wholes], [x]),
        "all_gather_single": lambda: dist.all_gather_into_tensor(double, x),
        "all_gather_single_coalesced": lambda: world.all_gather_single_coalesced([double], [x]),
        "reduce_scatter": lambda: dist.reduce_scatter(half, halves),
        "reduce_scatter_single": lambda: dist.reduce_scatter_tensor(half, x),
        "reduce_scatter_single_coalesced": lambda: world.reduce_scatter_single_coalesced([half], [x]),
        "gather": lambda: dist.gather(x, **({} if rank else gathers), dst=0),
        "gather_single": lambda: world.gather_single(double, x),
        "scatter": lambda: dist.scatter(half, None if rank else halves, 0),
        "alltoall": lambda: dist.all_to_all([*wholes[0].chunk(2)], halves),
        "all_to_all_single": lambda: dist.all_to_all_single(wholes[0], x),
        "barrier": dist.barrier,
        "send": lambda: dist.recv(x, 0) if rank else dist.send(x, 1),
        "recv": lambda: dist.send(x, 0) if rank else dist.recv(x, 1),
        "recv_anysource": lambda: dist.send(x, 0) if rank else dist.recv(x),
    }[name]()
    if isinstance(work, dist.Work):
        work.wait()
    return x, half, double


def make(door, name, rank, x):
    return (_horovod if door == "horovod" else _backend)(name, rank, x.clone())
