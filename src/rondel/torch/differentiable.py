"""The blocking, out-of-place collectives, with Horovod's rules for their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rondel.agreement.notes import Notes
from rondel.runtime import cached_calls, collectives, int8
from rondel.runtime.group import Group
from rondel.runtime.reductions import Op
from rondel.torch import arguments, no_compile

_Rule = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: _Rule, backward: _Rule, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.rule = backward
        return tuple(forward(tensors))

    @staticmethod
    @no_compile.function
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.rule(gradients)


def _run(forward: _Rule, backward: _Rule, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if torch.is_grad_enabled() and any([getattr(tensor, "requires_grad", False) for tensor in tensors]):
        return _Collective.apply(forward, backward, *tensors)
    return forward(tensors)


def _backward(name: str | None) -> str:
    return f"{name or 'unnamed'}.grad"


def allreduce(group: Group, name: str | None, tensors: Sequence[Tensor], op: Op) -> Sequence[Tensor]:
    def forward(sources: Sequence[Tensor]) -> Sequence[Tensor]:
        targets = [*map(arguments.like, sources)]
        if len(sources) == 1:
            cached_calls.allreduce(group, name, sources[0], targets[0], op)
            return targets
        return group.engine.run(collectives.allreduce(group, name, sources, targets, op))

    return _run(forward, lambda gradients: allreduce(group, _backward(name), gradients, op), tensors)


def allreduce_int8(group: Group, name: str | None, tensors: Sequence[Tensor], op: Op) -> Sequence[Tensor]:
    def forward(sources: Sequence[Tensor]) -> Sequence[Tensor]:
        targets = [*map(arguments.like, sources)]
        floats = all([each.is_floating_point() or each.is_complex() for each in targets])
        if not (floats and len({each.device for each in targets}) == 1 and int8.crosses_hosts(group)):
            return allreduce(group, name, sources, op)
        group.engine.run(int8.allreduce(group, name, sources, targets, op))
        return targets

    int8.check(op)
    return _run(forward, lambda gradients: allreduce_int8(group, _backward(name), gradients, op), tensors)


def allgather(group: Group, name: str | None, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    own_rows: list[slice] = []

    def forward(sources: Sequence[Tensor]) -> Sequence[Tensor]:
        call = collectives.allgather(group, name, sources)
        gather = call.perform

        def perform(notes: Notes) -> Any:
            for index, rows in enumerate(notes[group.engine.rank][0]):
                start = sum(note[0][index] for rank, note in notes.items() if rank < group.engine.rank)
                own_rows.append(slice(start, start + rows))
            return gather(notes)

        call.perform = perform
        return group.engine.run(call)

    def backward(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        averages = allreduce(group, _backward(name), gradients, Op("Average"))
        return [average[rows] for average, rows in zip(averages, own_rows, strict=True)]

    return _run(forward, backward, tensors)


def broadcast(group: Group, name: str | None, tensor: Tensor, root: int) -> Tensor:
    def forward(sources: Sequence[Tensor]) -> Sequence[Tensor]:
        target = (arguments.copy if root == group.engine.rank else arguments.like)(sources[0])
        return group.engine.run(collectives.broadcast(group, name, [target], root))

    def backward(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        return [allreduce(group, _backward(name), gradients, Op("Average"))[0] * (root == group.engine.rank)]

    return _run(forward, backward, [tensor])[0]


def alltoall(group: Group, name: str | None, tensor: Tensor, splits: list[int]) -> tuple[Tensor, list[int]]:
    received: list[int] = []
    left_out = (len(tensor) - sum(splits), *tensor.shape[1:])

    def forward(sources: Sequence[Tensor]) -> Sequence[Tensor]:
        result, received[:] = group.engine.run(collectives.alltoall(group, name, sources[0], splits))
        return [result]

    def backward(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        returned, _ = alltoall(group, _backward(name), gradients[0], received)
        return [torch.cat([returned, returned.new_zeros(left_out)])]

    return _run(forward, backward, [tensor])[0], received


def reducescatter(group: Group, name: str | None, tensors: Sequence[Tensor], op: Op) -> Sequence[Tensor]:
    factor = op.prescale * op.postscale * (group.size if op.name == "Sum" else 1)
    return _run(
        lambda sources: group.engine.run(collectives.reducescatter(group, name, sources, op)),
        lambda gradients: [gathered * factor for gathered in allgather(group, _backward(name), gradients)],
        tensors,
    )
