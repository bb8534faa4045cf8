"""torch's collectives as calls for the engine. They write into the caller's tensors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rondel.agreement.notes import Notes, Uniform, distinct
from rondel.compat import distributed
from rondel.errors import MismatchError
from rondel.runtime import collectives, layouts, reductions, scalars
from rondel.runtime.call import Call
from rondel.runtime.group import Group
from rondel.runtime.reductions import Op
from rondel.text.tables import who

_NAMES = {"SUM": "Sum", "AVG": "Average", "PRODUCT": "Product", "MIN": "Min", "MAX": "Max"}
_NAMES |= {"BAND": "And", "BOR": "Or", "BXOR": "Xor"}
_OPS = {getattr(dist.ReduceOp, theirs): Op(ours) for theirs, ours in _NAMES.items()}


def operation(given: Any) -> Op:
    if op := _OPS.get(given.op):
        return op
    if given.op != dist.ReduceOp.PREMUL_SUM:
        raise ValueError(f"{given.op} is not a reduce operation. Use one of {', '.join(_NAMES)}.")
    return Op("Sum", distributed.premul_factor(given))


def squeezed(tensor: Tensor) -> Tensor:
    """Scripts often pair a scalar on one rank with shape [1] on another, so sizes of 1 do not count."""
    shape = tensor.shape
    if (shape and (len(shape) == 1 or 1 not in shape)) or tensor.layout is not torch.strided:
        return tensor
    return torch.atleast_1d(tensor.detach().squeeze())


def counted(tensor: Tensor, count: int) -> tuple[Any, ...]:
    """The description for a call in which shapes are free. A count of -1 may differ between ranks."""
    dtype, device, _ = layouts.describe(tensor)
    return ((dtype, device, (count,)),)


def _alike(kind: str, tensors: Sequence[Tensor]) -> None:
    if len(found := {layouts.describe(tensor)[:2] for tensor in tensors}) > 1:
        listed = ", ".join(sorted(map(" on ".join, found)))
        raise ValueError(f"the tensors of one {kind} need one type and device, but these are {listed}.")


def _one_each(kind: str, group: Group, parts: Sequence[Any]) -> None:
    if len(parts) != group.size:
        raise ValueError(
            f"{kind} needs one part for each of the group's {group.size} ranks, not {len(parts)}."
        )


def writing(outputs: Sequence[Tensor], build: Callable[[list[Tensor]], Call]) -> Call:
    """`build` gets contiguous tensors to fill: the outputs themselves, where they are so."""
    targets = [*map(layouts.plain, outputs)]
    if all(map(operator.is_, outputs, targets)):
        return build(targets)
    return collectives.copying_back(build(targets), targets, outputs)


def _cut(tensor: Tensor, counts: list[int]) -> Sequence[Tensor]:
    """A contiguous tensor's elements, in parts."""
    return (tensor if tensor.dim() == 1 else tensor.view(-1)).split_with_sizes(counts)


def shares(kind: str, group: Group, whole: Tensor, part: Tensor) -> list[int]:
    """The elements of `whole` for each member."""
    _alike(kind, [whole, part])
    if whole.numel() != part.numel() * group.size:
        raise ValueError(
            f"{kind} among {group.size} ranks needs one tensor {group.size} times as large as the other, "
            f"not {list(whole.shape)} and {list(part.shape)}."
        )
    return [part.numel()] * group.size


def together(calls: Sequence[Call]) -> Call:
    """Calls of one kind, with no notes, as one."""
    if not calls:
        raise ValueError("a coalesced call needs at least one tensor.")
    kind, options, _ = calls[0].spec
    spec = kind, options, tuple(each for call in calls for each in call.spec[2])
    return Call(calls[0].key, spec, None, lambda notes: [call.perform(notes) for call in calls])


def allreduce(group: Group, tensors: Sequence[Tensor], op: Op) -> Call:
    if len(tensors) == 1 and tensors[0].is_sparse:
        return _sparse_allreduce(group, tensors[0], op)
    return collectives.allreduce_in_place(group, None, [*map(squeezed, tensors)], op)


def _sparse_allreduce(group: Group, tensor: Tensor, op: Op) -> Call:
    if op not in (Op("Sum"), Op("Average")):
        raise ValueError("sparse tensors take only ReduceOp.SUM and AVG. Use to_dense() for the others.")
    call = collectives.sparse_allreduce(group, None, tensor.detach().coalesce(), op)
    gather = call.perform
    call.perform = torch.no_grad()(lambda notes: tensor.copy_(gather(notes).coalesce()))
    return call


def _member(group: Group, index: int) -> int:
    if not 0 <= index < group.size:
        raise ValueError(f"there is no rank {index} in this group of {group.size}.")
    return group.members[index]


def reduce(group: Group, tensor: Tensor, root: int, op: Op) -> Call:
    source, options = squeezed(tensor), {**op.options(), "root": _member(group, root)}
    if group.size == 2 and not (group.routes.share_memory(group.members) or scalars.suit(op, [source])):
        return _reduce_at_root(group, source, root, op, options)
    target = source if root == group.index else torch.empty_like(source)
    call = collectives.allreduce(group, None, [source], [target], op)
    call.spec = "reduce", options, call.spec[2]
    return call


def _reduce_at_root(group: Group, tensor: Tensor, root: int, op: Op, options: dict[str, Any]) -> Call:
    """A reducescatter in which the root's part is everything: half the bytes of an allreduce."""
    described = (layouts.describe(tensor),)
    reductions.check(op, [tensor])

    def build(tensors: list[Tensor]) -> Call:
        def perform(_: Notes) -> None:
            reductions.reducescatter(group, op, parts, parts[group.index])

        parts = _only(group, tensors[0], root)
        return group.call("reduce", None, perform, options, described)

    return writing([tensor], build) if root == group.index else build([layouts.plain(tensor)])


def broadcast(group: Group, tensors: Sequence[Tensor], root: int) -> Call:
    return collectives.broadcast(group, None, [*map(squeezed, tensors)], _member(group, root))


def _allgather(group: Group, tensor: Tensor, targets: Sequence[Tensor]) -> Call:
    described, source = counted(tensor, tensor.numel()), layouts.plain(tensor)
    if source.data_ptr() != targets[group.index].data_ptr():  # FSDP gathers in place
        (source,) = layouts.unaliased([source], targets)

    def perform(_: Notes) -> None:
        group.transport(source.device).allgather(source, targets)

    return group.call("allgather", None, perform, tensors=described)


def allgather_single(group: Group, output: Tensor, tensor: Tensor) -> Call:
    counts = shares("allgather", group, output, tensor)
    return writing([output], lambda targets: _allgather(group, tensor, _cut(targets[0], counts)))


def allgather(group: Group, outputs: Sequence[Tensor], tensor: Tensor) -> Call:
    _one_each("allgather", group, outputs)
    _alike("allgather", [tensor, *outputs])

    def build(targets: list[Tensor]) -> Call:
        call = _allgather(group, tensor, targets)
        if all(target.numel() == tensor.numel() for target in targets):
            return call
        return _with_counts(group, "allgather", {}, [tensor] * group.size, targets, call.perform)

    return writing(outputs, build)


def _with_counts(
    group: Group,
    kind: str,
    options: dict[str, Any],
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    move: Callable[[Notes], None],
) -> Call:
    """A call whose parts may differ in size. Each member checks that all get as much as they expect."""

    def check(notes: Notes) -> None:
        if isinstance(notes, Uniform) and len({*notes.note[1], *notes.note[2]}) == 1:  # all parts are equal
            return
        sent = zip(*[notes[rank][1] for rank in group.members], strict=True)
        for receiver, coming in zip(group.members, sent, strict=True):
            if coming != (due := notes[receiver][2]):
                at = next(index for index in range(group.size) if coming[index] != due[index])
                sender, taker = (who([r], group.engine.hosts) for r in (group.members[at], receiver))
                raise MismatchError(
                    f"ranks disagree on {kind}.\n  {sender} sends {coming[at]} elements to {taker}, which "
                    f"has room for {due[at]}.\nGive each part the same size on both sides."
                )

    def perform(notes: Notes) -> None:
        check(notes)
        move(notes)

    # The note: the size that the description leaves open, the elements for each member, and those from each.
    counts = tuple([source.numel() for source in sources])
    note = [max(counts)], counts, tuple([target.numel() for target in targets])
    call = group.call(kind, None, perform, options, counted(sources[0], -1), note)
    call.check = check
    return call


def _exchange(
    group: Group, kind: str, options: dict[str, Any], sources: Sequence[Tensor], targets: Sequence[Tensor]
) -> Call:
    sources = layouts.unaliased(sources, targets)

    def move(notes: Notes) -> None:
        longest = max([note[0][0] for note in distinct(notes)]) * sources[0].itemsize
        group.transport(sources[0].device).alltoall(sources, targets, longest)

    return _with_counts(group, kind, options, sources, targets, move)


def alltoall(
    group: Group, outputs: Sequence[Tensor], inputs: Sequence[Tensor], kind: str = "alltoall", **options: Any
) -> Call:
    _one_each(kind, group, outputs)
    _one_each(kind, group, inputs)
    _alike(kind, [*outputs, *inputs])
    sources = [*map(layouts.plain, inputs)]
    return writing(outputs, lambda targets: _exchange(group, kind, options, sources, targets))


def _row_counts(group: Group, tensor: Tensor, splits: Sequence[int]) -> list[int]:
    rows, *rest = tensor.shape or (1,)
    splits = splits or [rows // group.size] * group.size
    if len(splits) != group.size or sum(splits) != rows or min(splits) < 0:
        raise ValueError(
            f"alltoall cannot cut {rows} rows into {list(splits)} for {group.size} ranks. "
            "Pass one split size for each rank, so that they add up to the size of dimension 0."
        )
    width = torch.Size(rest).numel()
    return [int(split) * width for split in splits]


def alltoall_single(
    group: Group,
    output: Tensor,
    tensor: Tensor,
    output_splits: Sequence[int] = (),
    splits: Sequence[int] = (),
) -> Call:
    _alike("alltoall", [output, tensor])
    sources = _cut(layouts.plain(tensor), _row_counts(group, tensor, splits))
    due = _row_counts(group, output, output_splits)
    return writing([output], lambda targets: _exchange(group, "alltoall", {}, sources, _cut(targets[0], due)))


def _only(group: Group, tensor: Tensor, index: int | None) -> list[Tensor]:
    """Parts for an alltoall, all of which are empty but that of `index`."""
    nothing = tensor.new_empty(0)
    return [tensor if each == index else nothing for each in range(group.size)]


def gather(group: Group, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> Call:
    outputs = outputs if root == group.index else _only(group, tensor, None)
    return alltoall(group, outputs, _only(group, tensor, root), "gather", root=_member(group, root))


def gather_single(group: Group, output: Tensor, tensor: Tensor, root: int) -> Call:
    if root != group.index:
        return gather(group, [], tensor, root)
    counts = shares("gather", group, output, tensor)
    return writing([output], lambda targets: gather(group, _cut(targets[0], counts), tensor, root))


def scatter(group: Group, output: Tensor, inputs: Sequence[Tensor], root: int) -> Call:
    inputs = inputs if root == group.index else _only(group, output, None)
    return alltoall(group, _only(group, output, root), inputs, "scatter", root=_member(group, root))


def _reducescatter(
    group: Group, output: Tensor, sources: Sequence[Tensor], op: Op, options: dict[str, Any], count: int
) -> Call:
    reductions.check(op, [output])

    def build(targets: list[Tensor]) -> Call:
        in_place = targets[0].data_ptr() == sources[group.index].data_ptr()
        parts = sources if in_place and not layouts.overlap(sources) else layouts.unaliased(sources, targets)

        def perform(_: Notes) -> None:
            reductions.reducescatter(group, op, parts, targets[0])

        return group.call("reducescatter", None, perform, options, counted(output, count))

    return writing([output], build)


def reducescatter_single(group: Group, output: Tensor, tensor: Tensor, op: Op) -> Call:
    counts = shares("reducescatter", group, tensor, output)
    return _reducescatter(
        group, output, _cut(layouts.plain(tensor), counts), op, op.options(), tensor.numel()
    )


def reducescatter(group: Group, output: Tensor, inputs: Sequence[Tensor], op: Op) -> Call:
    _one_each("reducescatter", group, inputs)
    _alike("reducescatter", [output, *inputs])
    counts = [tensor.numel() for tensor in inputs]
    if output.numel() != counts[group.index]:
        raise ValueError(
            f"reducescatter's output has {output.numel()} elements, but this rank's part has "
            f"{counts[group.index]}. Give both the same size."
        )
    options = op.options() | ({"sizes": counts} if len(set(counts)) > 1 else {})
    return _reducescatter(group, output, [*map(layouts.plain, inputs)], op, options, sum(counts))
