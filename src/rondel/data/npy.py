"""Rows of many .npy files as one dataset."""

import math
import warnings
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib import format as npy

from rondel.data.dataset import FileDataset, Transform
from rondel.data.files import DataError, Source, find_ending, some
from rondel.data.mapped_files import MappedFiles

_MAX_HEADER = 1 << 16
# Version 3 differs from 2 only in the encoding of field names, and arrays with fields are refused.
_HEADER_READERS = {
    (1, 0): npy.read_array_header_1_0,
    (2, 0): npy.read_array_header_2_0,
    (3, 0): npy.read_array_header_2_0,
}
# Wider rows are copied one by one. NumPy also limits the size of one element, and of a view of many.
_WIDE_ROW = 1 << 16


class _Shard(NamedTuple):
    path: str
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran: bool

    def describe(self) -> str:
        return f"{self.path} has {self.dtype.name} rows of shape {self.shape[1:]}"


def read_header(files: MappedFiles, number: int) -> _Shard:
    path, start, size = files.paths[number], files.starts[number], files.sizes[number]

    def read(count: int) -> bytes:
        """NumPy checks the length that a header claims only after it has read that much."""
        if file.tell() + count > size:
            raise DataError(f"{path} is cut short: it ends at byte {size}, inside its header.")
        if count > _MAX_HEADER:
            raise DataError(f"{path} claims a header of {count} bytes at byte 8; the limit is {_MAX_HEADER}.")
        return file.read(count)

    header: Any = SimpleNamespace(read=read)
    with open(path, "rb") as file:  # not through the mapping, whose first page fault would read far ahead
        magic = file.peek()[:6]
        if magic.startswith(b"PK"):
            raise DataError(f"{path} is an .npz archive. Unzip it, and pass the .npy files inside.")
        if not npy.MAGIC_PREFIX.startswith(magic):
            raise DataError(f"{path} is not an .npy file: it starts with {magic!r} at byte 0.")
        version = npy.read_magic(header)
        if version not in _HEADER_READERS:
            raise DataError(f"{path} has the unknown .npy version {version[0]}.{version[1]} at byte 6.")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about a header from Python 2, or a damaged one
                shape, fortran, dtype = _HEADER_READERS[version](header, _MAX_HEADER)
            if any(type(length) is not int or length < 0 for length in shape):
                raise ValueError(f"shape is not valid: {shape}")
        except (DataError, OSError):
            raise
        except Exception as error:  # NumPy lets the errors of Python's parser and tokenizer through
            at = 10 if version == (1, 0) else 12
            raise DataError(f"{path} has a damaged header at byte {at}: {str(error)[:150]}") from None
        offset = file.tell()
    if dtype.hasobject:
        raise DataError(f"{path} holds pickled Python objects, which are never loaded. Save plain numbers.")
    if dtype.kind not in "biufc" or dtype.char in "gG":
        raise DataError(
            f"{path} holds {dtype}, which no tensor can. Save plain numbers, each field in its own file."
        )
    if not shape:
        raise DataError(f"{path} holds one number and no rows. Save an array with one dimension or more.")
    end = offset + math.prod(shape) * dtype.itemsize
    if end != size:
        fault = "is cut short" if end > size else "holds more than one array, or has a damaged header"
        raise DataError(
            f"{path} {fault}: {dtype.name} {shape} ends at byte {end}, but the file at byte {size}."
        )
    return _Shard(path, start + offset, shape, dtype, fortran and len(shape) > 1)


class _Rows:
    """One array, in shards."""

    def __init__(self, source: Source) -> None:
        paths = find_ending(source, ".npy")
        self.files = MappedFiles(paths)
        shards = [read_header(self.files, number) for number in range(len(paths))]
        # Empty shards are ignored: np.save of an empty list writes float64, whatever the others hold.
        self.shards = [shard for shard in shards if shard.shape[0]] or shards[:1]
        first = self.shards[0]
        for shard in self.shards:
            if (shard.dtype.name, shard.shape[1:]) != (first.dtype.name, first.shape[1:]):
                raise DataError(f"Shards disagree: {first.describe()}, but {shard.describe()}.")
        self.dtype = np.dtype(first.dtype.name)
        self.shape = first.shape[1:]
        self.row_bytes = math.prod(self.shape) * self.dtype.itemsize
        counts = np.array([shard.shape[0] for shard in self.shards])
        self.ends = counts.cumsum()
        self.firsts = self.ends - counts
        self.length = int(self.ends[-1])
        # Row i of the whole lies at origins[its shard] + i * row_bytes.
        self.origins = np.array([shard.offset for shard in self.shards]) - self.firsts * self.row_bytes
        self.contiguous = not any(shard.fortran for shard in self.shards)
        native = all(shard.dtype.isnative for shard in self.shards)
        self.plain = self.contiguous and native and 0 < self.row_bytes <= _WIDE_ROW and self.length > 0
        self.row = np.dtype((np.void, self.row_bytes)) if self.plain else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"files" if key == "region" else key: value for key, value in state.items()})

    def advise(self, start: int, stop: int, advice: int) -> None:
        if self.contiguous:
            first, last = self.origins[self.ends.searchsorted((start, stop - 1), "right")].tolist()
            self.files.advise(first + start * self.row_bytes, last + stop * self.row_bytes, advice)

    def read(self, indices: np.ndarray) -> torch.Tensor:
        data = self.files.data
        numbers = self.ends.searchsorted(indices, "right")
        starts = self.origins[numbers] + indices * self.row_bytes
        if self.contiguous and len(indices) > 1:
            self.files.prefetch(starts, self.row_bytes)
        if self.plain:
            if self.row_bytes > 256:  # prefetch a byte of each row, so that the cache and TLB misses overlap
                np.frombuffer(data, np.uint8).take(starts)
            # A view in which a row starts at every byte, so that one look-up serves all shards.
            rows: np.ndarray = np.ndarray(len(data) - self.row_bytes + 1, self.row, data, 0, 1)
            return torch.from_numpy(rows[starts].view(self.dtype).reshape(-1, *self.shape))
        out = np.empty((len(indices), *self.shape), self.dtype)
        for number in np.unique(numbers).tolist():
            shard = self.shards[number]
            rows = np.ndarray(
                shard.shape, shard.dtype, data, shard.offset, order="F" if shard.fortran else "C"
            )
            places = np.flatnonzero(numbers == number)
            local = indices[places] - self.firsts[number]
            if self.row_bytes > _WIDE_ROW:
                for place, row in zip(places, local, strict=True):
                    out[place] = rows[row]
            else:
                out[places] = rows[local]
        return torch.from_numpy(out)


class NpyDataset(FileDataset):
    """The rows of .npy files, given as a pattern, a folder, a file or a list of files.

    An item is a tensor. Given a dict of such sources, an item is a dict of tensors with the same keys.
    """

    def __init__(self, source: Source | Mapping[str, Source], transform: Transform | None = None) -> None:
        super().__init__(transform)
        self._keys = list(source) if isinstance(source, Mapping) else None
        self._arrays = [
            _Rows(each) for each in (source.values() if isinstance(source, Mapping) else [source])
        ]
        if not self._arrays:
            raise ValueError("The dict of sources is empty.")
        if len({array.length for array in self._arrays}) > 1:
            counts = (
                f"{key!r} has {array.length} rows in {some(array.files.paths)}"
                for key, array in zip(source, self._arrays, strict=True)  # type: ignore[arg-type]
            )
            raise DataError(f"Arrays disagree in length: {'; '.join(counts)}.")

    def __len__(self) -> int:
        return self._arrays[0].length

    def _sample_bytes(self) -> int:
        return sum(array.row_bytes for array in self._arrays)

    def _advise(self, start: int, stop: int, advice: int) -> None:
        for array in self._arrays:
            array.advise(start, stop, advice)

    def _batch(self, indices: np.ndarray) -> Any:
        if self._keys is None:
            return self._arrays[0].read(indices)
        return {key: array.read(indices) for key, array in zip(self._keys, self._arrays, strict=True)}

    def _items(self, indices: np.ndarray) -> Iterable[Any]:
        columns = [array.read(indices).unbind() for array in self._arrays]
        if self._keys is None:
            return columns[0]
        return [dict(zip(self._keys, row, strict=True)) for row in zip(*columns, strict=True)]
