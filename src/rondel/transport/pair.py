"""The transport between two ranks that share no memory. Every operation is a swap of two arrays.

Data goes straight from and into the caller's tensors, and always in its own type.
"""

import ctypes
import operator
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from rondel.transport import packing
from rondel.transport.gloo import GlooPair
from rondel.transport.interface import Finish, Reduction
from rondel.transport.packing import flat, raw

_BATCH_BYTES = 8 << 20
_ROUND_BYTES = 1 << 20  # so that it is still in the cache when it is reduced
_ROUNDS_UNDER_WAY = 2
_WHOLE_BYTES = 1 << 20  # up to here, a second swap costs more than reducing the other half too


class Pair:
    def __init__(self, me: int, link: GlooPair) -> None:
        self._me, self._other, self._swap = me, 1 - me, link.swap

    @torch.inference_mode()
    def allreduce(self, sources: Sequence[Tensor], targets: Sequence[Tensor], how: Reduction) -> None:
        arrays, dtype = [*map(flat, sources)], sources[0].dtype
        results = arrays if all(map(operator.is_, sources, targets)) else [*map(flat, targets)]
        # Otherwise the sign of a zero or the bits of a NaN can depend on the CPU, so only one may reduce.
        portable = not dtype.is_floating_point or (dtype.itemsize > 2 and how.op in ("sum", "product"))
        for pieces, places in packing.batches(arrays, results, _BATCH_BYTES // dtype.itemsize):
            array = packing.join(pieces)
            result = places[0] if len(places) == 1 else array
            if portable and array.nbytes <= _WHOLE_BYTES:
                self._reduce(array, array, result, how)
            else:
                parts, halves = array.tensor_split(2), result.tensor_split(2)
                self._reduce(parts[self._other], parts[self._me], halves[self._me], how)
                self._swap(halves[self._me], halves[self._other])()
            packing.spread(result, places)

    @torch.inference_mode()
    def reducescatter(self, sources: Sequence[Tensor], target: Tensor, how: Reduction) -> None:
        self._reduce(flat(sources[self._other]), flat(sources[self._me]), flat(target), how)

    def _reduce(self, outgoing: Tensor, own: Tensor, target: Tensor, how: Reduction) -> None:
        """Send `outgoing`, and reduce `own` with what comes back."""
        step = _ROUND_BYTES // own.itemsize
        if (longest := max(outgoing.numel(), own.numel())) <= step:
            return self._round(outgoing, own, target, torch.empty_like(own), how)()
        inboxes, running = own.new_empty(_ROUNDS_UNDER_WAY, step), deque[Finish]()
        for index, at in enumerate(range(0, longest, step)):
            if len(running) == _ROUNDS_UNDER_WAY:
                running.popleft()()
            leaving, staying, place = (array[at : at + step] for array in (outgoing, own, target))
            inbox = inboxes[index % _ROUNDS_UNDER_WAY, : staying.numel()]
            running.append(self._round(leaving, staying, place, inbox, how))
        for finish in running:
            finish()

    def _round(self, outgoing: Tensor, own: Tensor, target: Tensor, inbox: Tensor, how: Reduction) -> Finish:
        wait = self._swap(outgoing, inbox)

        def finish() -> None:
            wait()
            packing.combine((inbox, own) if self._me else (own, inbox), target, how)

        return finish

    def broadcast(self, tensors: Sequence[Tensor], root: int) -> None:
        sending = root == self._me
        if len(tensors) == 1:
            return self._swap(flat(tensors[0]), None)() if sending else self._swap(None, flat(tensors[0]))()
        arrays = [*map(raw, tensors)]
        for pieces, _ in packing.batches(arrays, arrays, _BATCH_BYTES):
            self.broadcast([array := packing.join(pieces)], root)
            if not sending:
                with torch.inference_mode():
                    packing.spread(array, pieces)

    def allgather(self, source: Tensor, targets: Sequence[Tensor]) -> None:
        self.alltoall([source, source], targets, 0)

    def alltoall(self, sources: Sequence[Tensor], targets: Sequence[Tensor], longest: int) -> None:
        wait = self._swap(flat(sources[self._other]), flat(targets[self._other]))
        source, target = sources[self._me], targets[self._me]
        if source.nbytes and source.data_ptr() != target.data_ptr():
            ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
        wait()
