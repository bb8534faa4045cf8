"""The transport between two ranks that share no memory. Every operation is a swap of two arrays.

Data goes straight from and into the caller's tensors, and always in its own type.
"""

import ctypes
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rondel.transport import packing
from rondel.transport.gloo import GlooPair
from rondel.transport.interface import Finish, Reduction
from rondel.transport.packing import flat, raw

if TYPE_CHECKING:
    from rondel.transport.swaps import Swap

_BATCH_BYTES = 8 << 20
_ROUND_BYTES = 1 << 20  # so that it is still in the cache when it is reduced
_MESSAGES_AHEAD = 2  # more leave the cache, which makes 100 MB a quarter slower


class Pair:
    def __init__(self, me: int, link: GlooPair, native: bool) -> None:
        """`native` if both members have the core."""
        self._me, self._other, self._swap = me, 1 - me, link.swap
        self._memory: Tensor | None = None
        self._channel = None
        if native:
            from rondel.transport import swaps

            self._channel = swaps.Channel(link, me)

    def start_sum(self, sources: Sequence[Tensor], ahead: int | None = None) -> "Swap | None":
        """Begin an allreduce that goes on in the background, unless there is no kernel for it."""
        return (
            self._channel.start(sources, ahead) if self._channel and sources[0].is_floating_point() else None
        )

    def start_swap(self, outbox: Tensor, inbox: Tensor) -> Finish:
        """Begin to exchange two flat arrays in the background."""
        return self._swap(outbox, inbox)

    def allreduce(self, sources: Sequence[Tensor], targets: Sequence[Tensor], how: Reduction) -> None:
        if how.op == "sum" and (swap := self.start_sum(sources, _MESSAGES_AHEAD)):
            return swap.finish(sources, targets, how)
        self._allreduce_in_rounds(sources, targets, how)

    @torch.inference_mode()
    def _allreduce_in_rounds(
        self, sources: Sequence[Tensor], targets: Sequence[Tensor], how: Reduction
    ) -> None:
        arrays, dtype = [*map(flat, sources)], sources[0].dtype
        results = arrays if all(map(operator.is_, sources, targets)) else [*map(flat, targets)]
        # Otherwise the sign of a zero or the bits of a NaN can depend on the CPU, so only one may reduce.
        portable = not dtype.is_floating_point or (dtype.itemsize > 2 and how.op in ("sum", "product"))
        for pieces, places in packing.batches(arrays, results, _BATCH_BYTES // dtype.itemsize):
            array = packing.join(pieces)
            result = places[0] if len(places) == 1 else array
            if portable and array.nbytes <= _ROUND_BYTES:  # a second swap costs more than the other half
                self._swap(array, inbox := self._inboxes(dtype)[0, : array.numel()])()
                self._combine(array, inbox, result, how)
            else:
                halves = result.tensor_split(2)
                self._reduce(array.tensor_split(2), halves[self._me], halves[self._other], how)
            packing.spread(result, places)

    @torch.inference_mode()
    def reducescatter(self, sources: Sequence[Tensor], target: Tensor, how: Reduction) -> None:
        self._reduce([*map(flat, sources)], flat(target), None, how)

    def _reduce(self, parts: Sequence[Tensor], mine: Tensor, theirs: Tensor | None, how: Reduction) -> None:
        """Reduce this member's part into `mine`, and get the other's result in `theirs`, if that is given.

        Each round's data travels while the round before it is reduced.
        """
        own, outgoing, inboxes = parts[self._me], parts[self._other], self._inboxes(mine.dtype)
        step, longest = inboxes.shape[1], max(own.numel(), outgoing.numel())

        def start(at: int) -> tuple[Finish, Tensor, Tensor]:
            piece = own[at : at + step]
            inbox = inboxes[at // step % 2, : piece.numel()]
            return self._swap(outgoing[at : at + step], inbox), piece, inbox

        coming, returning = start(0), list[Finish]()
        for at in range(0, longest, step):
            wait, piece, inbox = coming
            if at + step < longest:
                coming = start(at + step)
            wait()
            self._combine(piece, inbox, place := mine[at : at + step], how)
            if theirs is not None:
                returning.append(self._swap(place, theirs[at : at + step]))
                if at:
                    returning.pop(0)()
        for wait in returning:
            wait()

    def _inboxes(self, dtype: torch.dtype) -> Tensor:
        if self._memory is None:  # kept, since fresh pages cost as much as the reduction
            self._memory = torch.empty(2, _ROUND_BYTES, dtype=torch.uint8, device="cpu")
        return self._memory.view(dtype)

    def _combine(self, own: Tensor, received: Tensor, target: Tensor, how: Reduction) -> None:
        packing.combine((received, own) if self._me else (own, received), target, how)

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
