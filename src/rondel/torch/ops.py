"""Horovod's collectives. Names ending in `_` work in place; `_async` ones return a handle for `synchronize`.

Ranks match calls by kind and name, in any order. Unnamed calls of one kind match in the order they are made.
"""

import contextlib
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from rondel.runtime import cached_calls, collectives
from rondel.runtime.group import Group
from rondel.runtime.reductions import Op
from rondel.torch import arguments, differentiable, handles, no_compile
from rondel.torch.arguments import OPS, Average, reduce_op, scatter_op
from rondel.torch.compression import Compression, cast_of
from rondel.torch.process_sets import ProcessSet, global_process_set, refuse

__all__ = ["allreduce", "allreduce_", "allreduce_async", "allreduce_async_", "sparse_allreduce_async"]
__all__ += ["grouped_allreduce", "grouped_allreduce_", "grouped_allreduce_async", "grouped_allreduce_async_"]
__all__ += ["allgather", "allgather_async", "grouped_allgather", "grouped_allgather_async"]
__all__ += ["broadcast", "broadcast_", "broadcast_async", "broadcast_async_"]
__all__ += ["grouped_reducescatter", "grouped_reducescatter_async", "reducescatter", "reducescatter_async"]
__all__ += ["alltoall", "alltoall_async", "barrier", "join"]

_first = itemgetter(0)


def _group(process_set: ProcessSet) -> Group:
    return process_set._group or refuse(process_set)


def _submit(
    process_set: ProcessSet, present: Callable[[Any], Any], build: Callable[..., Any], *given: Any
) -> int:
    group = _group(process_set)
    return handles.submit(group.engine, build(group, *given), present)


def _compressed(
    collective: Callable[..., Sequence[Tensor]],
    process_set: ProcessSet,
    name: str | None,
    tensors: Sequence[Tensor],
    compression: Any,
    op: Op,
) -> list[Tensor]:
    if compression is Compression.int8 and collective is differentiable.allreduce:
        return list(differentiable.allreduce_int8(_group(process_set), name, tensors, op))
    if cast_of(compression) and collective is differentiable.allreduce:
        op = op._replace(rounded=True)
    packed = [compression.compress(tensor) for tensor in tensors]
    results = collective(_group(process_set), name, [tensor for tensor, _ in packed], op)
    return [compression.decompress(result, ctx) for result, (_, ctx) in zip(results, packed, strict=True)]


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """postscale * op(prescale * tensor) over the ranks; by default their average. Differentiable."""
    how = reduce_op(average, op, prescale_factor, postscale_factor)
    return _compressed(differentiable.allreduce, process_set, name, [tensor], compression, how)[0]


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    # Written out, since each Python call here is a tenth of a small allreduce.
    group = process_set._group or refuse(process_set)
    how = average is None and prescale_factor == 1.0 and postscale_factor == 1.0 and OPS.get(op)
    how = how or reduce_op(average, op, prescale_factor, postscale_factor)
    run_cached = group.engine.run_cached
    if not run_cached(group, name, how, tensor, tensor):
        cached_calls.allreduce(group, name, tensor, tensor, how)
    return tensor


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    how = reduce_op(average, op, prescale_factor, postscale_factor)
    return _submit(process_set, _first, collectives.allreduce, name, [tensor], [arguments.like(tensor)], how)


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    how = reduce_op(average, op, prescale_factor, postscale_factor)
    return _submit(process_set, _first, collectives.allreduce, name, [tensor], [tensor], how)


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    how = reduce_op(average, op, prescale_factor, postscale_factor)
    return _compressed(differentiable.allreduce, process_set, name, tensors, compression, how)


def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> tuple[Tensor, ...]:
    how = reduce_op(average, op, prescale_factor, postscale_factor)
    group = _group(process_set)
    return tuple(group.engine.run(collectives.allreduce_in_place(group, name, list(tensors), how)))


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    how = reduce_op(average, op, prescale_factor, postscale_factor)
    targets = [*map(arguments.like, tensors)]
    return _submit(process_set, tuple, collectives.allreduce, name, list(tensors), targets, how)


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    how = reduce_op(average, op, prescale_factor, postscale_factor)
    return _submit(process_set, tuple, collectives.allreduce_in_place, name, list(tensors), how)


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Returns a function that waits, and gives the entries of all ranks as one uncoalesced tensor."""
    group = _group(process_set)
    call = group.engine.submit(collectives.sparse_allreduce(group, name, tensor, reduce_op(None, op)))
    return lambda: group.engine.wait(call)


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """The rows of all ranks, in rank order. Their numbers may differ. Differentiable."""
    return differentiable.allgather(_group(process_set), name, [tensor])[0]


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return _submit(process_set, _first, collectives.allgather, name, [tensor])


def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[Tensor, ...]:
    return tuple(differentiable.allgather(_group(process_set), name, tensors))


def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return _submit(process_set, tuple, collectives.allgather, name, tensors)


def broadcast(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """A copy of the tensor of `root_rank`, which counts in the whole job. Differentiable."""
    return differentiable.broadcast(_group(process_set), name, tensor, root_rank)


def broadcast_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    cached_calls.broadcast(_group(process_set), name, tensor, root_rank)
    return tensor


def broadcast_async(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return broadcast_async_(arguments.copy(tensor), root_rank, name, process_set)


def broadcast_async_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return _submit(process_set, _first, collectives.broadcast, name, [tensor], root_rank)


def alltoall(
    tensor: Tensor,
    splits: Sequence[int] | Tensor | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    """Send `splits[i]` rows to member i; with `splits`, also return how many each sent. Differentiable."""
    group = _group(process_set)
    result, rows = differentiable.alltoall(group, name, tensor, arguments.splits(tensor, splits, group.size))
    return result if splits is None else (result, arguments.received_splits(rows, splits))


def alltoall_async(
    tensor: Tensor,
    splits: Sequence[int] | Tensor | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    def present(result: tuple[Tensor, list[int]]) -> tuple[Tensor, Tensor]:
        return result[0], arguments.received_splits(result[1], splits)

    counts = arguments.splits(tensor, splits, _group(process_set).size)
    return _submit(process_set, present, collectives.alltoall, name, tensor, counts)


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """This rank's share of the rows of the reduction. Differentiable."""
    how = scatter_op(op, prescale_factor, postscale_factor)
    return _compressed(differentiable.reducescatter, process_set, name, [tensor], compression, how)[0]


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    how = scatter_op(op, prescale_factor, postscale_factor)
    return _submit(process_set, _first, collectives.reducescatter, name, [tensor], how)


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    how = scatter_op(op, prescale_factor, postscale_factor)
    return _compressed(differentiable.reducescatter, process_set, name, tensors, compression, how)


def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    how = scatter_op(op, prescale_factor, postscale_factor)
    return _submit(process_set, tuple, collectives.reducescatter, name, tensors, how)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    group = _group(process_set)
    group.engine.run(group.call("barrier", None))


def join(device: int = -1) -> int:
    """Stand in with zeros until all ranks have run out of data. Returns the rank that joined last."""
    group = _group(global_process_set)
    with torch.cuda.device(device) if device >= 0 and torch.cuda.is_available() else contextlib.nullcontext():
        return group.engine.run(group.call("join", None, lambda notes: [*notes][-1]))


no_compile.module(globals())
