"""An allreduce of floats between two ranks, in one step: each sends all its values, and both sum them.

Nothing that is sent depends on what arrives, so once it has started, Gloo's socket thread does the rest while
the caller computes. The native kernels give the same bits on any CPU.

A rank that has lately waited for the link packs its float32 values without loss (csrc/lossless.h). It decides
that alone, and says so in a header. Every message has one, unless it goes straight from a large tensor.
"""

import ctypes
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rondel import _core
from rondel.transport.gloo import GlooPair
from rondel.transport.interface import Finish, Reduction
from rondel.transport.packing import raw
from rondel.transport.shm import kernel

_BLOCK_BYTES = 1 << 20  # of a message, so that one is summed while the next travels
_COPIED_BYTES = 256 << 10  # a smaller tensor is copied into a block with others, to save a message
_HEADER_BYTES = 64  # the first tells whether the swap is packed; the others keep the values aligned
_ROOM = _HEADER_BYTES + _core.lossless_capacity(_BLOCK_BYTES // 4)
_TIMED_BYTES = 32 << 10  # a smaller swap waits for the link's latency, and tells nothing of its rate
_SLOW_SECONDS = 2e-9  # of waiting, for each byte sent; well above what it takes to pack and unpack one

_Piece = tuple[int, int, int]  # a tensor's index, an offset into it, and a length, in bytes
_Cut = tuple[list[_Piece], bool]  # the pieces of a message, and whether they are copied


class _Message(NamedTuple):
    cut: _Cut
    blocks: list[Tensor]  # that it holds; the first is its inbox
    wait: Finish


class Channel:
    """What the swaps of one link share."""

    def __init__(self, link: GlooPair, me: int) -> None:
        self.link, self.me = link, me
        self.free: list[Tensor] = []  # kept, since fresh pages would cost more than the sum
        self.excess: deque[float] = deque(maxlen=16)  # how much longer the last swaps waited than a fast link

    def take(self) -> Tensor:
        return self.free.pop() if self.free else torch.empty(_ROOM, dtype=torch.uint8, device="cpu")

    def start(self, sources: Sequence[Tensor], ahead: int | None) -> "Swap":
        """Send all messages, or only so many `ahead` of the one that `finish` sums."""
        return Swap(self, sources, ahead)


class Swap:
    def __init__(self, channel: Channel, sources: Sequence[Tensor], ahead: int | None) -> None:
        sizes = [source.nbytes for source in sources]
        self._channel, self._timed = channel, sum(sizes) >= _TIMED_BYTES
        self._packed = self._timed and sources[0].dtype == torch.float32 and sum(channel.excess) > 0
        self._excess = 0.0
        self._unsent, self._messages = deque(_cut(sizes)), deque[_Message]()
        while self._unsent and len(self._messages) != ahead:
            self._send(sources)

    def _send(self, sources: Sequence[Tensor]) -> None:
        pieces, copied = cut = self._unsent.popleft()
        blocks = [self._channel.take()]
        if copied:
            blocks.append(self._channel.take())
            values, size = _write_header(blocks[-1], False), 0
            for index, _, length in pieces:
                ctypes.memmove(values + size, sources[index].data_ptr(), length)
                size += length
        else:
            [(index, offset, size)] = pieces
            values = sources[index].data_ptr() + offset
        if self._packed:
            blocks.append(self._channel.take())
            size = _core.lossless_pack(values, size // 4, _write_header(blocks[-1], True))
        straight = len(blocks) == 1
        outbox = (
            raw(sources[index])[offset : offset + size] if straight else blocks[-1][: _HEADER_BYTES + size]
        )
        self._excess -= size * _SLOW_SECONDS
        # Gloo lets a message be shorter than its inbox.
        self._messages.append(_Message(cut, blocks, self._channel.link.swap(outbox, blocks[0])))

    def _await(self, message: _Message) -> None:
        started = time.monotonic()
        message.wait()
        self._excess += time.monotonic() - started

    def wait(self) -> None:
        """Afterwards the sources may change. May be repeated."""
        for message in self._messages:
            self._await(message)

    def finish(self, sources: Sequence[Tensor], targets: Sequence[Tensor], how: Reduction) -> None:
        """`sources` hold the values that were sent."""
        channel, packed = self._channel, False
        while self._messages:
            self._await(message := self._messages.popleft())
            (pieces, copied), blocks, _ = message
            theirs = blocks[0].data_ptr()
            if copied or packed:
                packed, theirs = ctypes.c_bool.from_address(theirs).value, theirs + _HEADER_BYTES
            if packed:
                blocks.append(channel.take())
                count = sum([length for _, _, length in pieces]) // 4
                _core.lossless_unpack(theirs, count, blocks[-1].data_ptr())
                theirs = blocks[-1].data_ptr()
            operands = []
            for index, offset, length in pieces:
                own, target = sources[index].data_ptr() + offset, targets[index].data_ptr() + offset
                operands.append(
                    (theirs, own, target, length) if channel.me else (own, theirs, target, length)
                )
                theirs += length
            kernel(sources[0].dtype, how).combine(operands)
            channel.free += blocks
            if self._unsent:
                self._send(sources)
        if self._timed:
            channel.excess.append(self._excess)

    def close(self) -> None:
        """Give up the result. May be repeated."""
        self.wait()
        while self._messages:
            self._channel.free += self._messages.pop().blocks


def _write_header(block: Tensor, packed: bool) -> int:
    """Returns the address that follows it."""
    ctypes.c_bool.from_address(address := block.data_ptr()).value = packed
    return address + _HEADER_BYTES


def _cut(sizes: list[int]) -> list[_Cut]:
    """The first message is a copied one even if it has no piece, since the other rank needs its header."""
    small: list[_Piece] = []
    messages, room = [(small, True)], _BLOCK_BYTES
    for index, size in enumerate(sizes):
        if size >= _COPIED_BYTES:
            starts = range(0, size, _BLOCK_BYTES)
            messages += [([(index, at, min(_BLOCK_BYTES, size - at))], False) for at in starts]
        elif size:
            if size > room:
                messages.append((small := [], True))
                room = _BLOCK_BYTES
            small.append((index, 0, size))
            room -= size
    return messages
