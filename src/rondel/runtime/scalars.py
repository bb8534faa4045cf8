"""An allreduce of a few numbers, in a job whose monitors decide. The numbers travel as the call's note, and
the monitors reduce them, so the call takes one round trip.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rondel.agreement import events
from rondel.agreement.notes import Folded, Notes, fold
from rondel.runtime import layouts
from rondel.runtime.call import Call
from rondel.runtime.group import Group
from rondel.runtime.reductions import Op

_MOST_NUMBERS = 8
_OPS = {Op("Sum"): "sum", Op("Average"): "sum", Op("Min"): "min", Op("Max"): "max"}
_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64}


def suit(op: Op, tensors: Sequence[Tensor]) -> bool:
    first = tensors[0]
    small = len(tensors) == 1 and 0 < first.numel() <= _MOST_NUMBERS
    return small and op in _OPS and first.is_cpu and first.dtype in _DTYPES


def allreduce(
    group: Group, name: str | None, source: Tensor, targets: Sequence[Tensor], op: Op, described: Any
) -> Call:
    def perform(notes: Notes) -> Sequence[Tensor]:
        totals = notes.note if isinstance(notes, Folded) else _fold_here(group, _OPS[op], source)
        _write(totals, group.size if op.name == "Average" else 1, targets[0])
        return targets

    call = group.call("allreduce", name, perform, op.options(), described)
    if group.engine.idle:  # otherwise an earlier call may have yet to write to `source`
        call.entry_kind, call.note = events.FOLD, (_OPS[op], source.flatten().tolist())
    return call


def _fold_here(group: Group, operation: str, source: Tensor) -> list[Any]:
    """For a call in which some member sent no numbers. It gives the bits that the monitors would have."""
    rows = source.new_empty(group.size, source.numel())
    group.transport(source.device).allgather(layouts.plain(source), rows.unbind())
    numbers = dict(zip(group.members, rows.tolist(), strict=True))
    hosts = [[numbers[rank] for rank in host if rank in numbers] for host in group.routes.hosts]
    return fold(operation, [fold(operation, host) for host in hosts if host])


def _write(totals: list[Any], divisor: int, target: Tensor) -> None:
    if target.is_floating_point():
        wide, totals = torch.float64, [total / divisor for total in totals]
    else:  # as in C: wrap around at 64 bits, and truncate toward zero
        wrapped = [(total + (1 << 63)) % (1 << 64) - (1 << 63) for total in totals]
        wide, totals = torch.int64, [-(-each // divisor) if each < 0 else each // divisor for each in wrapped]
    with torch.inference_mode():
        target.data.copy_(torch.tensor(totals, dtype=wide, device="cpu").view(target.shape))
