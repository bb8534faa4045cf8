"""The collectives on tensors. Each function checks its arguments and returns a call for the engine to run."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rondel.agreement.events import Spec
from rondel.agreement.notes import Notes, distinct
from rondel.compat.serialization import sparse_parts
from rondel.errors import HorovodInternalError, MismatchError
from rondel.runtime import int8, layouts, reductions, scalars
from rondel.runtime.call import Call
from rondel.runtime.group import Group
from rondel.runtime.reductions import Op
from rondel.transport import streams


class _NoRows(MismatchError, IndexError):
    """Horovod raises IndexError from the blocking call, and HorovodInternalError from the other."""


def _describe(tensors: Sequence[Tensor], free_rows: bool = False) -> tuple[Any, ...]:
    if not tensors:
        raise ValueError("a grouped call needs at least one tensor.")
    described = tuple([layouts.describe(tensor, free_rows) for tensor in tensors])
    if len(tensors) > 1 and len({tensor.device for tensor in tensors}) > 1:
        raise HorovodInternalError("the tensors of one call are on several devices. Make one call for each.")
    return described


def _layouts(group: Group, notes: Notes) -> Collection[Any]:
    return (
        distinct(notes) if len(notes) == group.size else [*notes.values(), None]
    )  # stand-ins are contiguous


def allreduce(
    group: Group, name: str | None, sources: Sequence[Tensor], targets: Sequence[Tensor], op: Op
) -> Call:
    """The result is `targets`, which may be `sources`."""
    described = _describe(sources)
    reductions.check(op, sources)
    note = layouts.note(sources, targets)
    if not group.routes.local and scalars.suit(op, sources):
        return scalars.allreduce(group, name, sources[0], targets, op, described)

    def perform(notes: Notes) -> Sequence[Tensor]:
        layouts.apply(partial(reductions.allreduce, group, op), sources, targets, _layouts(group, notes))
        return targets

    def perform_whole(notes: Notes) -> Sequence[Tensor]:
        for source, target in zip(sources, targets, strict=True):
            reductions.adasum(group, op, source, target)
        return targets

    run = perform_whole if op.name == "Adasum" else perform
    return group.call("allreduce", name, run, op.options(), described, note)


def allreduce_in_place(group: Group, name: str | None, tensors: Sequence[Tensor], op: Op) -> Call:
    """Tensors that share memory, as tied weights do, are reduced as copies."""
    if len(tensors) == 1:
        return allreduce(group, name, tensors, tensors, op)
    _describe(tensors)
    if not layouts.overlap(tensors):
        return allreduce(group, name, tensors, tensors, op)
    copies = [tensor.detach().clone() for tensor in tensors]
    return copying_back(allreduce(group, name, copies, copies, op), copies, tensors)


def copying_back(call: Call, copies: Sequence[Tensor], outputs: Sequence[Tensor]) -> Call:
    """`call` writes into `copies`. Have it go on to copy those to `outputs`, which become its result."""
    layouts.note(outputs, outputs)  # refuses an expanded tensor
    move = call.perform

    def perform(notes: Notes) -> Sequence[Tensor]:
        move(notes)
        with torch.inference_mode():
            for output, copy in zip(outputs, copies, strict=True):
                if output is not copy:
                    output.data.copy_(copy)
        return outputs

    call.perform = perform
    return call


def broadcast(
    group: Group, name: str | None, tensors: Sequence[Tensor], root: int, labels: Sequence[str] = ()
) -> Call:
    """In place; the result is `tensors`. `root` is a rank of the job. `labels` name the tensors in errors."""
    if root not in group.members:
        raise ValueError(f"root_rank {root!r} is not among the {group.size} ranks of this broadcast.")
    root, described = int(root), _describe(tensors)
    if labels:
        described = tuple((*each, label) for each, label in zip(described, labels, strict=True))

    def perform(notes: Notes) -> Sequence[Tensor]:
        if len(notes) < group.size and root not in notes:
            raise MismatchError(f"rank {root} has joined, so it cannot be the root of a broadcast.")
        transport, index = group.transport(tensors[0].device), group.members.index(root)
        layouts.apply(
            lambda _, targets: transport.broadcast(targets, index), tensors, tensors, _layouts(group, notes)
        )
        return tensors

    return group.call("broadcast", name, perform, {"root": root}, described, layouts.note(tensors, tensors))


def allgather(group: Group, name: str | None, tensors: Sequence[Tensor], **options: Any) -> Call:
    """The result is, for each tensor, the rows of all members. `options` only have to agree."""
    described = _describe(tensors, free_rows=True)
    sources = [layouts.plain(tensor) for tensor in tensors]

    def perform(notes: Notes) -> list[Tensor]:
        if not all(shape for _, _, shape in described):
            raise _NoRows(
                "allgather joins tensors along dimension 0, which a scalar lacks. Pass tensor.reshape(1)."
            )
        results = []
        for index, source in enumerate(sources):
            rows = [notes[rank][0][index] if rank in notes else 0 for rank in group.members]
            results.append(source.new_empty((sum(rows), *source.shape[1:])))
            group.transport(source.device).allgather(source, results[-1].split_with_sizes(rows))
        return results

    rows = [len(tensor) if tensor.dim() else 0 for tensor in tensors]
    return group.call("allgather", name, perform, options, described, (rows,))


def sparse_allreduce(group: Group, name: str | None, tensor: Tensor, op: Op) -> Call:
    """The result holds the entries of all members, uncoalesced."""
    if not tensor.is_sparse:
        raise ValueError(f"expected a sparse COO tensor, not {tensor.layout}. Use allreduce or to_sparse().")
    indices, values = sparse_parts(tensor)
    call = allgather(group, name, [indices.T, values], size=list(tensor.shape), op=op.name)
    gather = call.perform

    def perform(notes: Notes) -> Tensor:
        indices, values = gather(notes)
        if op.name == "Average":
            exact = values.is_floating_point() or values.is_complex()
            values.div_(group.size, rounding_mode=None if exact else "trunc")
        return torch.sparse_coo_tensor(
            indices.T.contiguous(), values, tensor.shape, device=values.device, check_invariants=False
        )

    call.perform = perform
    return call


def alltoall(group: Group, name: str | None, tensor: Tensor, splits: list[int]) -> Call:
    """`splits[i]` rows go to member i. The result is the rows received, and how many came from each."""
    described = _describe([tensor], free_rows=True)
    source = layouts.plain(tensor).detach()

    def perform(notes: Notes) -> tuple[Tensor, list[int]]:
        rows = [notes[rank][1][group.index] if rank in notes else 0 for rank in group.members]
        longest = max(max(note[1]) for note in distinct(notes)) * source.shape[1:].numel() * source.itemsize
        result = source.new_empty((sum(rows), *source.shape[1:]))
        parts = source[: sum(splits)].split_with_sizes(splits)
        group.transport(source.device).alltoall(parts, result.split_with_sizes(rows), longest)
        return result, rows

    return group.call("alltoall", name, perform, None, described, ([len(tensor)], splits))


def reducescatter(group: Group, name: str | None, tensors: Sequence[Tensor], op: Op) -> Call:
    """The result is this member's rows of each tensor's reduction; earlier members get the spare ones."""
    described = _describe(tensors)
    reductions.check(op, tensors)
    if not all(shape for _, _, shape in described):
        raise ValueError("reducescatter splits dimension 0, which a scalar lacks. Use allreduce.")
    parts = [layouts.plain(tensor).detach().tensor_split(group.size) for tensor in tensors]

    def perform(notes: Notes) -> list[Tensor]:
        results = [torch.empty_like(sources[group.index]) for sources in parts]
        for sources, result in zip(parts, results, strict=True):
            reductions.reducescatter(group, op, sources, result)
        return results

    return group.call("reducescatter", name, perform, op.options(), described)


def stand_in(group: Group, spec: Spec, notes: Notes) -> None:
    """Take part, with zeros or no rows, in a call that the ranks that have not joined are making."""
    kind, options, described = spec
    zeros = [
        torch.zeros(
            [max(0, size) for size in shape], dtype=getattr(torch, dtype), device=streams.usual(device)
        )
        for dtype, device, shape, *_ in described
    ]
    if kind == "allreduce" and "compression" in options:
        int8.allreduce(group, None, zeros, zeros, Op("Sum")).perform(notes)
    elif kind == "allreduce":
        allreduce(group, None, zeros, zeros, Op.of(options)).perform(notes)
    elif kind == "broadcast":
        broadcast(group, None, zeros, options["root"]).perform(notes)
    elif kind == "allgather":
        allgather(group, None, zeros).perform(notes)
    elif kind == "alltoall":
        alltoall(group, None, zeros[0], [0] * group.size).perform(notes)
    elif kind == "reducescatter":
        reducescatter(group, None, zeros, Op.of(options)).perform(notes)
    elif described:
        raise HorovodInternalError(f"a rank that has joined cannot take part in {kind}.")
