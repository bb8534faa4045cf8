"""Carries GPU tensors over a CPU transport, through host memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rondel.transport.interface import Reduction, Transport
from rondel.transport.packing import flat


def _down(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [flat(tensor).cpu() for tensor in tensors]


def _room(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [torch.empty(tensor.numel(), dtype=tensor.dtype) for tensor in tensors]


@torch.inference_mode()
def _up(copies: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    for copy, target in zip(copies, targets, strict=True):
        flat(target).copy_(copy)


class Staged:
    def __init__(self, inner: Transport) -> None:
        self._inner = inner

    def allreduce(self, sources: Sequence[Tensor], targets: Sequence[Tensor], how: Reduction) -> None:
        copies = _down(sources)
        self._inner.allreduce(copies, copies, how)
        _up(copies, targets)

    def reducescatter(self, sources: Sequence[Tensor], target: Tensor, how: Reduction) -> None:
        copies = _room([target])
        self._inner.reducescatter(_down(sources), copies[0], how)
        _up(copies, [target])

    def broadcast(self, tensors: Sequence[Tensor], root: int) -> None:
        copies = _down(tensors)
        self._inner.broadcast(copies, root)
        _up(copies, tensors)

    def allgather(self, source: Tensor, targets: Sequence[Tensor]) -> None:
        copies = _room(targets)
        self._inner.allgather(flat(source).cpu(), copies)
        _up(copies, targets)

    def alltoall(self, sources: Sequence[Tensor], targets: Sequence[Tensor], longest: int) -> None:
        copies = _room(targets)
        self._inner.alltoall(_down(sources), copies, longest)
        _up(copies, targets)
