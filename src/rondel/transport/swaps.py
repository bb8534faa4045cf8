"""An allreduce of floats between two ranks, in one step: each sends all its values, and both sum them.

Nothing that is sent depends on what arrives, so once it has started, Gloo's socket thread does the rest while
the caller computes. The native kernels give the same bits on any CPU.
"""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from rondel.transport.gloo import GlooPair
from rondel.transport.interface import Finish, Reduction
from rondel.transport.packing import raw
from rondel.transport.shm import kernel

_BLOCK_BYTES = 1 << 20  # of a message, so that one is summed while the next travels
_COPIED_BYTES = 256 << 10  # a smaller tensor is copied into a block with others, to save a message

_Piece = tuple[int, int, int]  # a tensor's index, an offset into it, and a length, in bytes


class Swap:
    def __init__(self, link: GlooPair, me: int, blocks: list[Tensor], sources: Sequence[Tensor]) -> None:
        """It takes from the free `blocks`, and returns them. Fresh pages would cost more than the sum."""
        self._me, self._free, self._taken = me, blocks, list[Tensor]()
        self._messages: list[tuple[list[_Piece], Tensor, Finish]] = []
        for pieces in _cut([source.nbytes for source in sources]):
            index, offset, size = pieces[0]
            if len(pieces) == 1:
                outbox = raw(sources[index])[offset : offset + size]
            else:
                outbox = self._take(size := sum([length for _, _, length in pieces]))
                address = outbox.data_ptr()
                for index, _, length in pieces:
                    ctypes.memmove(address, sources[index].data_ptr(), length)
                    address += length
            inbox = self._take(size)
            self._messages.append((pieces, inbox, link.swap(outbox, inbox)))

    def _take(self, size: int) -> Tensor:
        block = self._free.pop() if self._free else torch.empty(_BLOCK_BYTES, dtype=torch.uint8, device="cpu")
        self._taken.append(block)
        return block[:size]

    def wait(self) -> None:
        """Afterwards the sources may change. May be repeated."""
        for _, _, wait in self._messages:
            wait()

    def finish(self, sources: Sequence[Tensor], targets: Sequence[Tensor], how: Reduction) -> None:
        """`sources` hold the values that were sent."""
        operands = []
        for pieces, inbox, wait in self._messages:
            received = inbox.data_ptr()
            for index, offset, length in pieces:
                own, target = sources[index].data_ptr() + offset, targets[index].data_ptr() + offset
                operands.append(
                    (received, own, target, length) if self._me else (own, received, target, length)
                )
                received += length
            wait()
            kernel(sources[0].dtype, how).combine(operands)
            operands.clear()
        self.close()

    def close(self) -> None:
        """Give up the result. May be repeated."""
        self.wait()
        self._free += reversed(self._taken)
        self._taken, self._messages = [], []


def _cut(sizes: list[int]) -> list[list[_Piece]]:
    """The pieces of each message."""
    messages: list[list[_Piece]] = []
    small: list[_Piece] = []
    room = 0
    for index, size in enumerate(sizes):
        if size >= _COPIED_BYTES:
            messages += [[(index, at, min(_BLOCK_BYTES, size - at))] for at in range(0, size, _BLOCK_BYTES)]
        elif size:
            if size > room:
                messages.append(small := [])
                room = _BLOCK_BYTES
            small.append((index, 0, size))
            room -= size
    return messages
