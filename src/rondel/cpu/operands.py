"""Checks that a kernel's operands are dense CPU tensors, and no subclasses."""

from typing import Any

import torch
from torch import Tensor


def ordinary(*tensors: Any) -> bool:
    return all(
        type(each) in (Tensor, torch.nn.Parameter)
        and each.is_cpu
        and each.layout == torch.strided
        and not each.is_nested
        for each in tensors
    )


def ordinary_floats(input: Any, weight: Any, bias: Any) -> bool:
    """Whether a layer would compute in float32."""
    tensors = (input, weight) if bias is None else (input, weight, bias)
    floats = ordinary(*tensors) and all(each.dtype == torch.float32 for each in tensors)
    return floats and not torch.is_autocast_enabled("cpu")
