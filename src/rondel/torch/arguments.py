"""Turns the arguments of Horovod's collectives into the runtime's."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rondel.errors import HorovodInternalError
from rondel.runtime import layouts
from rondel.runtime.reductions import Op

__all__ = ["Adasum", "Average", "Max", "Min", "Product", "Sum"]

Average, Sum, Adasum, Min, Max, Product = range(6)
OPS: dict[int | None, Op] = dict(enumerate(map(Op, ("Average", "Sum", "Adasum", "Min", "Max", "Product"))))
OPS[None] = OPS[Average]


def reduce_op(average: bool | None, op: int | None, prescale: float = 1.0, postscale: float = 1.0) -> Op:
    if average is not None:
        if op is not None:
            raise ValueError("pass op or average, not both.")
        warnings.warn(
            "average= is deprecated; pass op=hvd.Average or hvd.Sum.", DeprecationWarning, stacklevel=3
        )
        op = Average if average else Sum
    if op not in OPS:
        raise ValueError(f"op={op!r} is not known. Use hvd.Average, Sum, Adasum, Min, Max or Product.")
    if prescale == 1 and postscale == 1:
        return OPS[op]
    return Op(OPS[op].name, float(prescale), float(postscale))


def scatter_op(op: int, prescale: float, postscale: float) -> Op:
    if op not in (Average, Sum):
        raise HorovodInternalError("reducescatter takes op=hvd.Average or op=hvd.Sum.")
    return reduce_op(None, op, prescale, postscale)


def like(tensor: Tensor) -> Tensor:
    """Room for a result."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        layouts.describe(tensor)  # refuses what cannot be sent
    return torch.empty_like(tensor)


def copy(tensor: Tensor) -> Tensor:
    return like(tensor).copy_(tensor.detach())


def splits(tensor: Tensor, given: Sequence[int] | Tensor | None, size: int) -> list[int]:
    if not layouts.describe(tensor)[2]:
        raise ValueError("alltoall splits dimension 0, which a scalar lacks.")
    if given is None:
        if len(tensor) % size:
            raise ValueError(f"{len(tensor)} rows do not divide among {size} ranks. Pass splits.")
        return [len(tensor) // size] * size
    counts: Any = given if isinstance(given, Tensor) else torch.as_tensor(given, device="cpu")
    if counts.is_floating_point() or (isinstance(given, Tensor) and counts.dtype != torch.int32):
        raise ValueError(f"splits must be a list of integers or an int32 tensor, not {counts.dtype}.")
    if counts.shape != (size,) or counts.min() < 0 or counts.sum() > len(tensor):
        raise ValueError(
            f"splits must be {size} counts that add up to at most {len(tensor)}, not {counts.tolist()}."
        )
    return counts.tolist()


def received_splits(rows: list[int], given: Sequence[int] | Tensor | None) -> Tensor:
    return torch.tensor(rows, dtype=torch.int32, device=given.device if isinstance(given, Tensor) else "cpu")
