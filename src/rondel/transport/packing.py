"""Fits lists of tensors, and the meaning of `Reduction`, to engines that take one flat array."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rondel.compat.serialization import copy_all
from rondel.transport.interface import Reduction

Batch = tuple[list[Tensor], list[Tensor]]  # flat sources and their targets

BITWISE = {"and": torch.bitwise_and, "or": torch.bitwise_or, "xor": torch.bitwise_xor}
# Unlike torch.sum, these give the same numbers whatever the CPU and its number of threads.
PAIRWISE: dict[str, Any] = {
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "product": torch.mul,
    **BITWISE,
}
_INTEGERS = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}  # with arithmetic
_FOLDS = {"sum": torch.sum, "min": torch.amin, "max": torch.amax, "product": torch.prod}
_FEW_ROWS = 4
_MEAN = Reduction("sum", divisor=2)


def flat(tensor: Tensor) -> Tensor:
    """A dense tensor's memory, unseen by autograd."""
    data = tensor.data
    return data if data.stride() == (1,) else data.as_strided((data.numel(),), (1,))


def raw(tensor: Tensor) -> Tensor:
    return flat(tensor).view(torch.uint8)


def exact(dtype: torch.dtype, how: Reduction) -> bool:
    """Whether these are integers whose own width gives the result that 64 bits would, overflow included."""
    return dtype in _INTEGERS and how[1:] == (1, 1, 1)


def wide(dtype: torch.dtype, how: Reduction) -> torch.dtype:
    """The type in which `dtype` is accumulated."""
    if exact(dtype, how):
        return dtype
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64


def batches(sources: Sequence[Tensor], targets: Sequence[Tensor], most: int) -> Iterator[Batch]:
    """Cut large flat tensors, and join small ones, into batches of at most `most` elements."""
    small: Batch = [], []
    room = most
    for source, target in zip(sources, targets, strict=True):
        size = source.numel()
        if most // 8 < size <= most:  # joining would cost more in copies than it saves in calls
            yield [source], [target]
        elif size > most:
            pieces = -(-size // most)
            for piece, place in zip(source.tensor_split(pieces), target.tensor_split(pieces), strict=True):
                yield [piece], [place]
        elif size:
            if size > room:
                yield small
                small, room = ([], []), most
            small[0].append(source)
            small[1].append(target)
            room -= size
    if small[0]:
        yield small


def join(tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    return torch.cat(list(tensors), out=tensors[0].new_empty(0))  # autocast leaves a call with `out` alone


def spread(array: Tensor, targets: Sequence[Tensor]) -> None:
    """The reverse of `join`."""
    if array is not targets[0]:
        copy_all(list(targets), array.split_with_sizes([target.numel() for target in targets]))


def _scale_(total: Tensor, factor: float, divisor: int = 1) -> None:
    if factor == 1 and divisor == 1:
        return
    if total.is_floating_point():
        total.mul_(factor / divisor)
    elif factor == 1:
        total.div_(divisor, rounding_mode="trunc")
    else:
        total.copy_(total.double().mul_(factor / divisor))


def _reorder_(keys: Tensor, dtype: torch.dtype) -> Tensor:
    """Between the bits of values of `dtype` and signed integers of the same order, in either direction."""
    limits = torch.iinfo(keys.dtype)
    if dtype.is_floating_point:
        return keys.bitwise_xor_((keys >> (limits.bits - 1)) & limits.max)
    return keys.bitwise_xor_(limits.min) if dtype == torch.uint64 else keys


def encode(array: Tensor, how: Reduction) -> Tensor:
    """A copy that is ready to be reduced: wide and prescaled.

    Engines lose a NaN in a minimum or maximum, so those are taken over integers, in which NaN always wins.
    """
    total = array.to(wide(array.dtype, how), copy=True)
    _scale_(total, how.prescale)
    if how.op not in ("min", "max") or exact(array.dtype, how):
        return total
    nan, keys = total.isnan(), total.view(torch.int32 if total.itemsize == 4 else torch.int64)
    return _reorder_(keys, array.dtype).masked_fill_(nan, getattr(torch.iinfo(keys.dtype), how.op))


def decode_(total: Tensor, how: Reduction, dtype: torch.dtype) -> Tensor:
    """The result, still wide, from the reduction of what `encode` made of arrays of `dtype`."""
    if how.op in ("min", "max") and not exact(dtype, how):
        total = _reorder_(total, dtype).view(wide(dtype, how))
    _scale_(total, how.postscale, how.divisor)
    return total


def fold(rows: Tensor, op: str) -> Tensor:
    """May overwrite the first row."""
    if len(rows) > _FEW_ROWS:
        return _FOLDS[op](rows, 0).to(rows.dtype)  # type: ignore[operator]
    total, *others = rows.unbind()
    for row in others:
        PAIRWISE[op](total, row, out=total)
    return total


def _finite(array: Tensor) -> bool:
    return not array.numel() or all(map(math.isfinite, array.aminmax()))


def combine(operands: tuple[Tensor, Tensor], target: Tensor, how: Reduction) -> None:
    """Reduce two flat arrays. torch computes on 16-bit floats in float32, and rounds once."""
    dtype, operation = target.dtype, PAIRWISE[how.op]
    if how[1:] == (1, 1, 1) and (dtype.is_floating_point or dtype in _INTEGERS or how.op in BITWISE):
        operation(*operands, out=target)
    elif how.prescale == 1 and dtype in (torch.float32, torch.float64):
        _scale_(operation(*operands, out=target), how.postscale, how.divisor)
    elif dtype.is_floating_point and how == _MEAN and _finite(total := torch.add(*operands)):
        torch.mul(total, 0.5, out=target)  # still one rounding: the sum is exact wherever halving is not
    else:
        first, second = (encode(operand, how) for operand in operands)
        target.copy_(decode_(operation(first, second, out=first), how, dtype))
