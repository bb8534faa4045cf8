"""An allreduce of a few numbers, in a job whose monitors decide. The numbers travel as the call's note, and
the monitors reduce them, so the call takes one round trip.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rondel.agreement import events, relay
from rondel.agreement.notes import Folded, Notes, fold
from rondel.runtime import layouts
from rondel.runtime.call import Call
from rondel.runtime.group import Group
from rondel.runtime.reductions import Op

_MOST_NUMBERS = 8
_OPS = {Op("Sum"): "sum", Op("Average"): "sum", Op("Min"): "min", Op("Max"): "max"}
_TYPES: dict[torch.dtype, Any] = {
    torch.float32: ctypes.c_float,
    torch.float64: ctypes.c_double,
    torch.int32: ctypes.c_int32,
    torch.int64: ctypes.c_int64,
}


def suit(op: Op, tensors: Sequence[Tensor]) -> bool:
    first = tensors[0]
    small = len(tensors) == 1 and 0 < first.numel() <= _MOST_NUMBERS
    return small and op in _OPS and first.is_cpu and first.dtype in _TYPES


def allreduce(
    group: Group, name: str | None, source: Tensor, targets: Sequence[Tensor], op: Op, described: Any
) -> Call:
    def perform(notes: Notes) -> Sequence[Tensor]:
        totals = notes.note if isinstance(notes, Folded) else _fold_here(group, _OPS[op], source)
        _write(totals, group.size if op.name == "Average" else 1, targets[0])
        return targets

    call = group.call("allreduce", name, perform, op.options(), described)
    if group.engine.idle:  # otherwise an earlier call may have yet to write to `source`
        call.entry_kind, call.note = events.FOLD, (_OPS[op], _numbers(layouts.plain(source)))
    return call


def _fold_here(group: Group, operation: str, source: Tensor) -> list[Any]:
    """For a call in which some member sent no numbers. It gives the bits that the monitors would have."""
    rows = source.new_empty(group.size, source.numel())
    group.transport(source.device).allgather(layouts.plain(source), rows.unbind())
    numbers = dict(zip(group.members, rows.tolist(), strict=True))
    hosts = [[numbers[rank] for rank in host if rank in numbers] for host in relay.assign(group.routes.hosts)]
    return fold(operation, [fold(operation, host) for host in hosts if host])


def _numbers(tensor: Tensor) -> list[Any]:
    return _memory(tensor)[:]


def _memory(tensor: Tensor) -> Any:
    """A contiguous tensor's elements. Reaching them through torch would take a tenth of the whole call."""
    return (_TYPES[tensor.dtype] * tensor.numel()).from_address(tensor.data_ptr())


def _write(totals: list[Any], divisor: int, target: Tensor) -> None:
    if divisor > 1 and target.is_floating_point():
        totals = [total / divisor for total in totals]
    elif divisor > 1:  # as in C: the sum wraps around at 64 bits, and the quotient is truncated toward zero
        wrapped = [ctypes.c_int64(total).value for total in totals]
        totals = [-(-each // divisor) if each < 0 else each // divisor for each in wrapped]
    _memory(plain := layouts.plain(target))[:] = totals
    if plain is not target:
        with torch.inference_mode():
            target.data.copy_(plain)
