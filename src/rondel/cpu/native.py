"""Convolution and max pooling on rondel's own kernels, csrc/layers.cpp.

Those trust their sizes, so all checks are here. Unusual or wrong arguments give None, and go to torch.
"""

from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rondel.compat.cpu import has_storage
from rondel.cpu.operands import ordinary_floats

BUILT = find_spec("rondel.cpu._layers") is not None
if BUILT:
    from rondel.cpu import _layers

# The width decides the order of sums. It follows torch's, which a saved choice records.
_LANES = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)
_MIN_SAMPLES = 16  # each vector lane takes one sample
_MAX_CHANNELS = 31  # in and out; with more, oneDNN is as fast
_MAX_PIXELS = 2**31  # of a plane, since pooling's indices are int32


class _Window(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]

    def over(self, input: Tensor) -> list[int]:
        """The height and width of the output."""
        return [
            (length + 2 * padding - size) // stride + 1
            for length, size, stride, padding in zip(input.shape[2:], *self, strict=True)
        ]


def _pair(value: Any, least: int) -> tuple[int, ...]:
    """An int or two ints as a pair. Empty if `value` is anything else, or out of range."""
    pair = tuple(value) if isinstance(value, tuple | list) else (value, value)
    fits = len(pair) == 2 and all(type(each) is int and least <= each < 2**15 for each in pair)
    return pair if fits else ()


def _window(input: Tensor, size: Any, stride: Any, padding: Any, dilation: Any) -> _Window | None:
    window = _Window(_pair(size, 1), _pair(stride, 1), _pair(padding, 0))
    if not all(window) or _pair(dilation, 1) != (1, 1) or input.dim() != 4 or not input.numel():
        return None
    return window if min(window.over(input)) > 0 else None


def _addressable(*tensors: Tensor | None) -> bool:
    """Whether each tensor's values can be read straight from its `data_ptr()`."""
    given = (each for each in tensors if each is not None)
    return all(
        has_storage(each) and each.data_ptr() and each.is_contiguous() and not each.is_neg() for each in given
    )


def _addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if each is None else each.data_ptr() for each in tensors]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, window: _Window) -> Tensor:
        output = input.new_empty(len(input), len(weight), *window.over(input))
        _layers.convolve(_addresses(input, weight, bias, output), input.shape, output.shape, window, _LANES)
        ctx.save_for_backward(input, weight)
        ctx.window, ctx.shapes = window, (input.shape, weight.shape, output.shape)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        input, weight = ctx.saved_tensors
        tensors = input, weight, (grad := grad.contiguous())
        window, needs = ctx.window, ctx.needs_input_grad[:3]
        # Assigning to `.data` can change a saved tensor, and a batched gradient has no address.
        usual = ordinary_floats(*tensors) and tuple(each.shape for each in tensors) == ctx.shapes
        if torch.is_grad_enabled() or not (usual and _addressable(*tensors)):
            rest = [len(weight)], window.stride, window.padding, (1, 1), False, (0, 0), 1, needs
            return *torch.ops.aten.convolution_backward.default(grad, input, weight, *rest), None
        grads = [torch.empty_like(each) if needs[at] else None for at, each in enumerate((input, weight))]
        addresses = _addresses(grad, input, weight, *grads)
        _layers.convolve_backward(addresses, input.shape, grad.shape, window, _LANES)
        return *grads, grad.sum((0, 2, 3)) if needs[2] else None, None


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    if not BUILT:  # which `optimize` refuses, but a pickled model can come from elsewhere
        raise RuntimeError("narrow_convolution needs a rondel that was installed with a C++ compiler.")
    if not ordinary_floats(input, weight, bias) or not _addressable(input, weight, bias):
        return None
    if padding in ("same", "valid") and stride in (1, (1, 1)) and all(size % 2 for size in weight.shape[2:]):
        padding = [size // 2 * (padding == "same") for size in weight.shape[2:]]
    if groups != 1 or not (window := _window(input, weight.shape[2:], stride, padding, dilation)):
        return None
    outputs, inputs = weight.shape[:2]
    if input.shape[1] != inputs or (bias is not None and bias.shape != (outputs,)):
        return None
    if len(input) < _MIN_SAMPLES or max(inputs, outputs) > _MAX_CHANNELS:
        return None
    return _Convolution.apply(input, weight, bias, window)


def pool(
    input: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> tuple[Tensor, Tensor] | None:
    """The maxima of an ordinary tensor and their indices, with torch's bits. Autograd does not see it."""
    if not BUILT or torch.get_num_threads() > 1:  # torch's pooling uses every thread
        return None
    if input.dtype != torch.float32 or not _addressable(input) or ceil_mode:
        return None
    window = _window(input, size, stride, padding, dilation)
    if not window or input.shape[2:].numel() >= _MAX_PIXELS:
        return None
    if any(2 * padding > size for size, padding in zip(window.size, window.padding, strict=True)):
        return None
    output = input.new_empty(*input.shape[:2], *window.over(input))
    indices = torch.empty_like(output, dtype=torch.int32)
    _layers.pool(_addresses(input, output, indices), input.shape, output.shape, window, _LANES)
    return output, indices.long()
