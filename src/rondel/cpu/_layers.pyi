"""csrc/layers.cpp: kernels on contiguous float32 tensors.

Each takes the tensors' addresses, the input's shape and the output's, the window's size, stride and padding,
and the most lanes that it may use. A bias or a gradient whose address is 0 is skipped.
"""

from collections.abc import Sequence

_Ints = Sequence[int]

def convolve(tensors: _Ints, before: _Ints, after: _Ints, window: Sequence[_Ints], lanes: int, /) -> None:
    """The input, the weight, the bias and the output."""

def convolve_backward(
    tensors: _Ints, before: _Ints, after: _Ints, window: Sequence[_Ints], lanes: int, /
) -> None:
    """The output's gradient, the input, the weight, and the gradients of these two."""

def pool(tensors: _Ints, before: _Ints, after: _Ints, window: Sequence[_Ints], lanes: int, /) -> None:
    """The input, the maxima, and their int32 indices."""
