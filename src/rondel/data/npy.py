"""Rows of many .npy files as one dataset."""

import ast
import math
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from rondel.data.dataset import FileDataset, Transform
from rondel.data.files import DataError, Source, find, some
from rondel.data.mapped_files import Region

_MAX_HEADER = 1 << 16
# Past this a row is copied by itself. NumPy also limits the size of one element, and of a view of many.
_WIDE_ROW = 1 << 16


class _Shard(NamedTuple):
    path: str
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran: bool

    def describe(self) -> str:
        return f"{self.path} has {self.dtype.name} rows of shape {self.shape[1:]}"


def _read_header(region: Region, number: int) -> _Shard:
    path, start, size = region.paths[number], region.starts[number], region.sizes[number]
    with open(path, "rb") as file:  # not through the mapping, whose first touch would read far ahead
        head = file.read(8)
        if head.startswith(b"PK"):
            raise DataError(f"{path} is an .npz archive. Unzip it, and pass the .npy files inside.")
        if not b"\x93NUMPY".startswith(head[:6]):
            raise DataError(f"{path} is not an .npy file: it starts with {head!r} at byte 0.")
        if len(head) == 8 and head[6:] not in (b"\1\0", b"\2\0", b"\3\0"):
            raise DataError(f"{path} has the unknown .npy version {head[6]}.{head[7]} at byte 6.")
        width = 2 if head[6:7] == b"\x01" else 4
        length = int.from_bytes(file.read(width), "little")
        offset = 8 + width + length
        if offset > size:
            raise DataError(f"{path} is cut short: it ends at byte {size}, inside its header.")
        if length > _MAX_HEADER:
            raise DataError(
                f"{path} claims a header of {length} bytes at byte 8; the limit is {_MAX_HEADER}."
            )
        text = file.read(length).decode("latin-1")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a damaged header makes both parsers warn
            header = ast.literal_eval(re.sub(r"(?<=\d)L\b", "", text).strip())  # Python 2 wrote (2L,)
            dtype = np.lib.format.descr_to_dtype(header["descr"])
        shape, fortran = header["shape"], header["fortran_order"]
        if (
            type(shape) is not tuple
            or type(fortran) is not bool
            or any(type(n) is not int or n < 0 for n in shape)
        ):
            raise ValueError
    except (SyntaxError, ValueError, TypeError, LookupError, MemoryError, RecursionError):
        raise DataError(f"{path} has a damaged header at byte {8 + width}: {text.strip()[:100]!r}") from None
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
        found, named = find(source)
        paths = found if named else [path for path in found if path.lower().endswith(".npy")]
        if not paths:
            raise FileNotFoundError(f"No .npy files among {some(found)}. Pass a list to use other names.")
        self.region = Region(paths)
        shards = [_read_header(self.region, number) for number in range(len(paths))]
        # An empty shard has no say: np.save of an empty list writes float64, whatever the others hold.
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

    def read(self, indices: np.ndarray) -> torch.Tensor:
        data = self.region.data
        numbers = self.ends.searchsorted(indices, "right")
        starts = self.origins[numbers] + indices * self.row_bytes
        if self.contiguous and len(indices) > 1:
            self.region.expect(starts, self.row_bytes)
        if self.plain:
            if self.row_bytes > 256:  # a byte of each row first: these cache and TLB misses overlap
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
                f"{key!r} has {array.length} rows in {some(array.region.paths)}"
                for key, array in zip(source, self._arrays, strict=True)  # type: ignore[arg-type]
            )
            raise DataError(f"Arrays disagree in length: {'; '.join(counts)}.")

    def __len__(self) -> int:
        return self._arrays[0].length

    def _batch(self, indices: np.ndarray) -> Any:
        if self._keys is None:
            return self._arrays[0].read(indices)
        return {key: array.read(indices) for key, array in zip(self._keys, self._arrays, strict=True)}

    def _items(self, indices: np.ndarray) -> Iterable[Any]:
        columns = [array.read(indices).unbind() for array in self._arrays]
        if self._keys is None:
            return columns[0]
        return [dict(zip(self._keys, row, strict=True)) for row in zip(*columns, strict=True)]
