"""Ways to shrink a tensor for its trip through a reduction."""

from typing import Any

import torch
from torch import Tensor

__all__ = ["BF16Compressor", "Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class Compressor:
    """Any object with these two methods will do."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        """Return what to reduce, and whatever `decompress` needs."""
        raise NotImplementedError

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        raise NotImplementedError


class NoneCompressor(Compressor):
    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        return tensor


class FP16Compressor(Compressor):
    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        return tensor.to(torch.float16) if tensor.is_floating_point() else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        return tensor.to(ctx)


class BF16Compressor(FP16Compressor):
    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        return tensor.to(torch.bfloat16) if tensor.is_floating_point() else tensor, tensor.dtype


class Int8Compressor(Compressor):
    """Floats cross hosts in 8 bits; see runtime/int8.py. An optimizer feeds the rounding errors back."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        raise ValueError(
            "Compression.int8 works in the optimizers, allreduce and grouped_allreduce, since 8-bit values "
            "cannot be summed as they are. Use Compression.fp16 here."
        )


class Compression:
    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
    int8 = Int8Compressor


def cast_of(compression: Any) -> torch.dtype | None:
    """The type in which floats travel, if that is all that `compression` does."""
    return (
        torch.float16
        if compression is FP16Compressor
        else torch.bfloat16
        if compression is BF16Compressor
        else None
    )
