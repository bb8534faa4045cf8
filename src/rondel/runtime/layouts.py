"""Fits tensors of any memory layout to transports, which take dense memory."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

_PIECE_BYTES = 4 << 20
_ROWS = ()  # contiguous
_SCATTERED = (-1,)

Move = Callable[[Sequence[Tensor], Sequence[Tensor]], None]


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(tensor: Tensor, free_rows: bool = False) -> tuple[Any, ...]:
    """What ranks must agree on. Refuses what has no plain memory."""
    if not isinstance(tensor, Tensor):
        raise ValueError(f"expected a tensor, not {type(tensor).__name__}. Use torch.tensor(value).")
    if tensor.layout is not torch.strided:
        raise ValueError(
            f"expected a dense tensor, not {tensor.layout}. Use to_dense() or sparse_allreduce_async."
        )
    if not tensor.data_ptr() and tensor.numel():
        raise ValueError(f"this {type(tensor).__name__} on {tensor.device} has no memory of its own to send.")
    shape = (-1, *tensor.shape[1:]) if free_rows and tensor.dim() else tuple(tensor.shape)
    return dtype_name(tensor.dtype), "cpu" if tensor.is_cpu else tensor.device.type, shape


def plain(tensor: Tensor) -> Tensor:
    """The values in row order; a copy only if needed."""
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def overlap(tensors: Sequence[Tensor]) -> bool:
    """Whether the memory ranges of any two intersect."""
    spans = []
    for tensor in tensors:
        if size := tensor.nbytes:
            if not tensor.is_contiguous():
                steps = zip(tensor.shape, tensor.stride(), strict=True)
                size = (1 + sum([(length - 1) * stride for length, stride in steps])) * tensor.itemsize
            spans.append((tensor.data_ptr(), size))
    return any([after < start + size for (start, size), (after, _) in pairwise(sorted(spans))])


def unaliased(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> Sequence[Tensor]:
    """`sources`, or copies of them if writing to `targets` could change them before they are sent."""
    distinct = {(source.data_ptr(), source.nbytes): source for source in sources}.values()
    return [source.detach().clone() for source in sources] if overlap([*distinct, *targets]) else sources


def _layout(source: Tensor, target: Tensor) -> tuple[int, ...]:
    if source.is_conj() or source.is_neg():
        return _SCATTERED
    if source.is_contiguous() and target.is_contiguous():
        return _ROWS
    if any(stride == 0 and size > 1 for stride, size in zip(target.stride(), target.shape, strict=True)):
        raise ValueError("an expanded tensor cannot be changed in place. Pass tensor.clone().")
    return source.stride() if source.stride() == target.stride() and is_dense(target) else _SCATTERED


def traits(tensor: Tensor) -> tuple[Any, ...]:
    """All that decides how a plain CPU tensor moves. Any other has none."""
    ordinary = type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided
    if not ordinary or tensor.is_conj() or tensor.is_neg():
        return ()
    return tensor.dtype, tensor.shape, tensor.stride()


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory."""
    steps = sorted([step for step in zip(tensor.stride(), tensor.shape, strict=True) if step[1] > 1])
    return [stride for stride, _ in steps] == [1, *[stride * size for stride, size in steps]][:-1]


def note(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> list[tuple[int, ...]] | None:
    """What the other ranks need to know of these tensors' layouts: nothing, if all are contiguous."""
    layouts = list(map(_layout, sources, targets))
    return layouts if any(layouts) else None


def alike(notes: Sequence[Sequence[tuple[int, ...]]]) -> bool:
    """Whether every tensor is dense, and is laid out alike on the ranks whose `note`s these are."""
    return _SCATTERED not in notes[0] and notes.count(notes[0]) == len(notes)


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.nbytes <= _PIECE_BYTES:
        yield tensor
    elif len(tensor) == 1:
        yield from _pieces(tensor[0])
    else:
        for rows in tensor.split(max(1, len(tensor) * _PIECE_BYTES // tensor.nbytes)):
            yield from _pieces(rows)


def apply(move: Move, sources: Sequence[Tensor], targets: Sequence[Tensor], notes: Collection[Any]) -> None:
    """Run an element-wise `move`, given every rank's `note`.

    A tensor that is dense and laid out alike on all ranks moves as it is. Any other goes through small
    contiguous copies, cut by shape alone so that all ranks cut alike.
    """
    if not any(notes):
        return move(sources, targets)
    direct = []
    for index, (source, target) in enumerate(zip(sources, targets, strict=True)):
        layouts = {each[index] if each else _ROWS for each in notes}
        if len(layouts) == 1 and _SCATTERED not in layouts:
            direct.append(index)
            continue
        with torch.inference_mode():
            room = source.new_empty(min(source.numel(), _PIECE_BYTES // source.itemsize))
            for piece, place in zip(_pieces(source.data), _pieces(target.data), strict=True):
                copy = room[: piece.numel()].view(piece.shape).copy_(piece)
                move([copy], [copy])
                place.copy_(copy)
    if direct:
        move([sources[index] for index in direct], [targets[index] for index in direct])
