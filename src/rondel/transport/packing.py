"""Gives an engine that reduces one flat array the meaning of `Reduction`, for any list of tensors."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from rondel.transport.interface import Reduction

BATCH_BYTES = 8 << 20


def flat(tensor: Tensor) -> Tensor:
    """A dense tensor's memory, unseen by autograd."""
    return tensor.data.as_strided((tensor.numel(),), (1,))


def raw(tensor: Tensor) -> Tensor:
    return flat(tensor).view(torch.uint8)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which `dtype` is accumulated."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64


def batches(
    sources: Sequence[Tensor], targets: Sequence[Tensor], most: int
) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Cut and join flat tensors into batches of `most` elements."""
    batch, room = [], most
    for source, target in zip(sources, targets, strict=True):
        at = 0
        while take := min(room, len(source) - at):
            batch.append((source[at : at + take], target[at : at + take]))
            at, room = at + take, room - take
            if not room:
                yield batch
                batch, room = [], most
    if batch:
        yield batch


def scale_(total: Tensor, factor: float, divisor: int = 1) -> None:
    if factor == 1 and divisor == 1:
        return
    if total.is_floating_point():
        total.mul_(factor / divisor)
    elif factor == 1:
        total.div_(divisor, rounding_mode="trunc")
    else:
        total.copy_(total.double().mul_(factor / divisor))


@torch.inference_mode()
def allreduce(
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    how: Reduction,
    reduce: Callable[[Tensor, str], None],
) -> None:
    """`reduce(array, op)` reduces a float32, float64 or int64 array in place."""
    dtype = wide(sources[0].dtype)
    for batch in batches([*map(flat, sources)], [*map(flat, targets)], BATCH_BYTES // dtype.itemsize):
        if len(batch) == 1 and batch[0][1].dtype == dtype:
            total = batch[0][1].copy_(batch[0][0])
        else:
            total = torch.cat([source.to(dtype) for source, _ in batch])
        scale_(total, how.prescale)
        reduce(total, how.op)
        scale_(total, how.postscale, how.divisor)
        for (_, target), part in zip(batch, total.split([len(target) for _, target in batch]), strict=True):
            target.copy_(part)
