"""Faster replacements for torch functions. Each returns None for arguments that it cannot speed up."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rondel.compat.cpu import onednn_linear
from rondel.cpu import native
from rondel.cpu.operands import ordinary, ordinary_floats

_MIN_PRODUCTS = 4_000_000  # in a smaller layer, the detour through Python costs more than it can save
_INPUT_PER_WEIGHT = 1  # with less input, transposing the weight and its gradient costs more than it saves
_LANES = 16  # float32 values in the widest vector
_PLANES = 32  # pooled side by side; more would leave the cache while they are transposed
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_rows, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(rows if needs_weight else None, weight if needs_rows else None)
        return onednn_linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        rows, weight = ctx.saved_tensors
        product = functional.linear if torch.is_grad_enabled() else onednn_linear  # for a second derivative
        grad = grad.contiguous()
        return (
            None if weight is None else product(grad, weight.t()),
            None if rows is None else product(grad.t(), rows.t()),
            grad.sum(0) if ctx.needs_input_grad[2] else None,
        )


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not ordinary_floats(input, weight, bias) or weight.dim() != 2:
        return None
    if input.numel() * len(weight) < _MIN_PRODUCTS:
        return None
    if input.shape[-1] != weight.shape[1] or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    rows = input if input.dim() == 2 else input.reshape(-1, input.shape[-1])
    result = _Linear.apply(
        rows.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous()
    )
    return result if input.dim() == 2 else result.view(*input.shape[:-1], -1)


def _pool_folded(input: Tensor, *window: Any) -> tuple[Tensor, Tensor]:
    """torch pools with vectors only across the channels of a channels-last tensor.

    Pooling treats all planes alike, so those of several samples can be viewed as the channels of one.
    """
    samples, channels, height, width = input.shape
    planes = math.gcd(samples * channels, _PLANES)
    planes = planes if planes >= _LANES else samples * channels
    folded = input.view(-1, planes, height, width).contiguous(memory_format=torch.channels_last)
    found = torch.ops.aten.max_pool2d_with_indices.default(folded, *window)
    pooled, places = (each.new_empty(samples, channels, *each.shape[2:]) for each in found)
    for target, source in zip((pooled, places), found, strict=True):
        target.view(source.shape).copy_(source)
    return pooled, places


class _Pool(torch.autograd.Function):
    """Replaces the forward pass only: torch's backward is already fast."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, window: tuple[Any, ...]) -> Tensor:
        pooled, places = native.pool(input, *window) or _pool_folded(input, *window)
        ctx.save_for_backward(input, places)
        ctx.window = window
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        input, places = ctx.saved_tensors
        return torch.ops.aten.max_pool2d_with_indices_backward.default(grad, input, *ctx.window, places), None


def _pool(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,  # torch sends such calls to another function
) -> Tensor | None:
    if not ordinary(input) or input.dim() != 4 or not input.is_contiguous() or not input.numel():
        return None
    return _Pool.apply(input, (kernel_size, stride or kernel_size, padding, dilation, ceil_mode))


def _convolution(function: Callable[..., Tensor], outputs: int) -> Callable[..., Tensor | None]:
    """`outputs` is the dimension of the weight that counts output channels."""

    def convolve(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        if not ordinary(input, weight) or input.dim() != weight.dim() or input.dim() not in CHANNELS_LAST:
            return None
        if weight.shape[outputs] < _LANES:  # the layers that follow could not fill a vector
            return None
        if weight.is_contiguous() and input.numel() < _INPUT_PER_WEIGHT * weight.numel():
            return None if input.is_contiguous() else function(input.contiguous(), weight, *args, **kwargs)
        # The parameter keeps its layout: optimizer state, DDP's buckets and users' code rely on that.
        last = CHANNELS_LAST[input.dim()]
        if weight.is_contiguous():  # so that the gradient has its strides even in dimensions of size 1
            weight = weight.view(-1).view(weight.shape)
        return function(input.to(memory_format=last), weight.to(memory_format=last), *args, **kwargs)

    return convolve


# Where two candidates replace one function, the earlier is tried first.
KERNELS: dict[str, dict[Any, Any]] = {
    "onednn_linear": {functional.linear: _linear},
    "vector_pooling": {functional.max_pool2d: _pool},
    "narrow_convolution": {torch.conv2d: native.convolve},
    "channels_last": {
        **{each: _convolution(each, 0) for each in (torch.conv2d, torch.conv3d)},
        **{each: _convolution(each, 1) for each in (torch.conv_transpose2d, torch.conv_transpose3d)},
    },
}
