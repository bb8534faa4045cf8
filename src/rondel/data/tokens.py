"""Windows over flat files of tokens."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from rondel.data.dataset import FileDataset, Transform, whole_number
from rondel.data.files import DataError, Source, find_ending, some
from rondel.data.mapped_files import MappedFiles
from rondel.data.npy import read_header
from rondel.text.messages import say_once


def _tokens(files: MappedFiles, number: int, dtype: np.dtype | None) -> tuple[int, int, np.dtype]:
    """Where a file's tokens start in `files.data`, how many there are, and their type."""
    path, size = files.paths[number], files.sizes[number]
    with open(path, "rb") as file:
        is_npy = file.read(6) == np.lib.format.MAGIC_PREFIX
    if is_npy or path.lower().endswith(".npy"):
        array = read_header(files, number)
        if len(array.shape) > 1:
            raise DataError(f"{path} has the shape {array.shape}, and is not flat. Use NpyDataset.")
        return array.offset, array.shape[0], array.dtype
    if dtype is None:
        raise ValueError(f'{path} does not tell the type of its tokens. Pass it, as in dtype="uint16".')
    if over := size % dtype.itemsize:
        raise DataError(f"{path} is cut short, or is not {dtype}: a token at byte {size - over} is partial.")
    return files.starts[number], size // dtype.itemsize, dtype


class TokenDataset(FileDataset):
    """Windows of `length` tokens from .bin or .npy files, given as a pattern, a folder, a file or a list.

    An item is an int64 tensor. A window starts every `stride` tokens, by default `length`, and lies in one
    file. `dtype` is the type of the tokens in files that have no header, such as "uint16".
    """

    def __init__(
        self,
        source: Source,
        length: int,
        transform: Transform | None = None,
        *,
        stride: int | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(transform)
        self._length = whole_number("length", length, 1)
        stride = self._length if stride is None else whole_number("stride", stride, 1)
        if isinstance(dtype, torch.dtype):
            dtype = str(dtype).removeprefix("torch.")
        given = None if dtype is None else np.dtype(dtype)
        paths = find_ending(source, ".bin", ".npy")
        self._files = MappedFiles(paths)
        offsets, sizes, kinds = zip(*(_tokens(self._files, n, given) for n in range(len(paths))), strict=True)
        filled = [(path, kind) for path, kind, size in zip(paths, kinds, sizes, strict=True) if size]
        if max(sizes) < self._length:
            raise DataError(f"No file holds a window of {length} tokens, only {max(sizes)}: {some(paths)}.")
        self._dtype = filled[0][1] if given is None else given
        for path, kind in filled:
            if kind != self._dtype or kind.kind not in "iu":
                wanted = "whole numbers" if kind == self._dtype else f"{self._dtype}, the type of the others"
                raise DataError(f"{path} holds {kind}, but its tokens must be {wanted}.")
        counts = np.maximum((np.array(sizes) - self._length) // stride + 1, 0)
        if short := [path for path, count in zip(paths, counts, strict=True) if not count]:
            say_once(f"skipping files of fewer than {length} tokens: {some(short)}")
        self._step, self._bytes = stride * self._dtype.itemsize, self._length * self._dtype.itemsize
        self._ends = counts.cumsum()
        # Window i of the whole starts at byte _origins[its file] + i * _step.
        self._origins = np.array(offsets) - (self._ends - counts) * self._step

    def __len__(self) -> int:
        return int(self._ends[-1])

    def _starts(self, indices: np.ndarray) -> np.ndarray:
        return self._origins[self._ends.searchsorted(indices, "right")] + indices * self._step

    def _sample_bytes(self) -> int:
        return self._step

    def _advise(self, start: int, stop: int, advice: int) -> None:
        first, last = self._starts(np.array([start, stop - 1])).tolist()
        self._files.advise(first, last + self._bytes, advice)

    def _batch(self, indices: np.ndarray) -> torch.Tensor:
        data, starts = self._files.data, self._starts(indices)
        self._files.prefetch(starts, self._bytes)
        # A view in which a window starts at every byte, so that one look-up serves all files.
        windows: np.ndarray = np.ndarray(len(data) - self._bytes + 1, (np.void, self._bytes), data, 0, 1)
        return torch.from_numpy(windows[starts].view(self._dtype).astype(np.int64).reshape(-1, self._length))

    def _items(self, indices: np.ndarray) -> Iterable[torch.Tensor]:
        return self._batch(indices).unbind()
