"""Carries tensors over a transport that works on another device, such as GPU tensors through host memory.

The copies are ordered on the current streams, and those to or from the host block until they are done.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rondel.transport.interface import Reduction, Transport
from rondel.transport.packing import flat


@torch.inference_mode()
def _back(copies: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    for copy, target in zip(copies, targets, strict=True):
        flat(target).copy_(copy)


class Staged:
    def __init__(self, inner: Transport, device: torch.device) -> None:
        self._inner, self._device = inner, device

    def _copies(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [flat(tensor).to(self._device, copy=True) for tensor in tensors]

    def _room(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.new_empty(tensor.numel(), device=self._device) for tensor in tensors]

    def allreduce(self, sources: Sequence[Tensor], targets: Sequence[Tensor], how: Reduction) -> None:
        copies = self._copies(sources)
        self._inner.allreduce(copies, copies, how)
        _back(copies, targets)

    def reducescatter(self, sources: Sequence[Tensor], target: Tensor, how: Reduction) -> None:
        copies = self._room([target])
        self._inner.reducescatter(self._copies(sources), copies[0], how)
        _back(copies, [target])

    def broadcast(self, tensors: Sequence[Tensor], root: int) -> None:
        copies = self._copies(tensors)
        self._inner.broadcast(copies, root)
        _back(copies, tensors)

    def allgather(self, source: Tensor, targets: Sequence[Tensor]) -> None:
        copies = self._room(targets)
        self._inner.allgather(self._copies([source])[0], copies)
        _back(copies, targets)

    def alltoall(self, sources: Sequence[Tensor], targets: Sequence[Tensor], longest: int) -> None:
        copies = self._room(targets)
        self._inner.alltoall(self._copies(sources), copies, longest)
        _back(copies, targets)
