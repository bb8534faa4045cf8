"""Carries a batch from a worker to its rank, in shared memory (a memfd that both have open).

    | large tensor | pad to 64 | large tensor | ... | pickle |

The rank names a free buffer in its request. The worker fills it and answers with the sizes over a socket,
which orders the two sides' accesses. Large tensors are then lent to the user as views of the buffer, which is
free again once the last view is gone. A memfd has no name, so nothing is left after `kill -9`, and
the size of /dev/shm does not matter.
"""

import io
import mmap
import os
import pickle
import weakref
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from rondel.system.machine import memory_file

# A smaller tensor is copied, so that keeping every batch's labels does not hold on to buffers.
_LARGE = 1 << 16


def _tensor(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...], order: list[int]) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=dtype).view(shape).permute(order)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided or not value.is_cpu:
            return NotImplemented
        if value.requires_grad or value.is_quantized or value.is_nested:
            return NotImplemented
        if not value.numel():
            return partial(torch.empty, dtype=value.dtype, device="cpu"), (tuple(value.shape),)
        dims = range(value.dim())
        order = list(dims) if value.is_contiguous() else sorted(dims, key=value.stride, reverse=True)
        dense = value.resolve_conj().resolve_neg().permute(order).contiguous()  # keeps channels-last
        octets = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
        return _tensor, (
            pickle.PickleBuffer(octets.data),
            value.dtype,
            tuple(dense.shape),
            [order.index(d) for d in dims],
        )


def _offsets(sizes: list[int]) -> list[int]:
    return [0, *accumulate(-(-size // 64) * 64 for size in sizes)]


class BatchBuffer:
    def __init__(self) -> None:
        self._fd = memory_file("rondel-batch")
        weakref.finalize(self, os.close, self._fd)
        self._memory = memoryview(b"")
        self._loan: weakref.ref[np.ndarray] | None = None

    @property
    def lent(self) -> bool:
        return self._loan is not None and self._loan() is not None

    def write(self, value: Any) -> list[int]:
        parts: list[memoryview] = []

        def keep_inline(buffer: pickle.PickleBuffer) -> bool:
            if large := buffer.raw().nbytes >= _LARGE:
                parts.append(buffer.raw())
            return not large

        stream = io.BytesIO()
        _Pickler(stream, 5, buffer_callback=keep_inline).dump(value)
        parts.append(stream.getbuffer())
        sizes = [len(part) for part in parts]
        offsets = _offsets(sizes)
        if offsets[-1] > len(self._memory):
            try:  # reserving the space turns a later SIGBUS into this error
                os.posix_fallocate(self._fd, 0, offsets[-1] + offsets[-1] // 8)
            except OSError as error:
                raise OSError(
                    error.errno, f"No room for a batch of {offsets[-1]} bytes: {error.strerror}"
                ) from None
            self._memory = memoryview(mmap.mmap(self._fd, 0))
        for part, offset in zip(parts, offsets, strict=False):
            self._memory[offset : offset + len(part)] = part
        return sizes

    def read(self, sizes: list[int], *, lend: bool) -> Any:
        offsets = _offsets(sizes)
        if offsets[-1] > len(self._memory):
            self._memory = memoryview(mmap.mmap(self._fd, 0))
        whole = np.frombuffer(self._memory, np.uint8)
        self._loan = weakref.ref(whole)  # every view keeps this array alive
        *buffers, stream = (
            whole[offset : offset + size] for offset, size in zip(offsets, sizes, strict=False)
        )
        return pickle.loads(stream.data, buffers=buffers if lend else [buffer.copy() for buffer in buffers])
