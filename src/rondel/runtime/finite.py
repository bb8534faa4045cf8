"""Tells cheaply whether gradients are finite, for `--check-numerics`."""

import math
from typing import Any

import torch
from torch import Tensor

from rondel.compat.serialization import has_storage, norm_all, sparse_parts
from rondel.transport.routes import NATIVE

if NATIVE:
    from rondel import _core

# torch sums so many values on one thread too, and takes longer to start than the core takes to finish.
_MOST_NATIVE = 32768 if NATIVE else -1


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # importing DTensor would take a second


def values(tensor: Any) -> Tensor:
    """The real numbers that this rank holds of a tensor, which may be sparse, complex or sharded."""
    if is_sharded(tensor):
        tensor = tensor.to_local()
    if tensor.is_sparse:
        tensor = sparse_parts(tensor)[1]
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def witness(grad: Tensor) -> Any:
    """One number, which is not finite if any of the gradient's is not, or rarely since their sum overflows.

    It may be a tensor, since reading that would make a GPU wait.
    """
    if type(grad) is Tensor and grad.layout is torch.strided:
        if not has_storage(grad):  # a batch of gradients under vmap, which no optimizer gets
            return 0.0
        small = grad.is_cpu and grad.dtype is torch.float32 and (count := grad.numel()) <= _MOST_NATIVE
        if small and grad.is_contiguous() and (address := grad.data_ptr()):  # torch's lazy zeros have none
            return 0.0 if _core.all_finite(address, count) else math.nan
    grad = values(grad.detach())
    return grad.sum(dtype=torch.promote_types(grad.dtype, torch.float32))


def look_finite(grads: list[Any]) -> bool:
    """An overflow gives a false alarm. A GPU gets a few launches for all, and is waited for once."""
    total = sum([witness(grad) for grad in grads if grad.is_cpu])
    if on_device := [values(grad.detach()) for grad in grads if not grad.is_cpu]:
        norms = norm_all(on_device)
        total += torch.stack([each.to(norms[0].device) for each in norms]).sum().item()
    return math.isfinite(total)
