"""TFRecord shards as a dataset with random access."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from google_crc32c import value as crc32c
from torch.utils.data import default_collate

from rondel.compat.dataloader import default_collate_fn_map
from rondel.data import example, records
from rondel.data.dataset import FileDataset, Transform
from rondel.data.files import DataError, Source, find
from rondel.data.indexes import match_indexes, misfit, read_index
from rondel.data.mapped_files import MappedFiles
from rondel.data.records import FOOTER, HEADER


class Record(dict[str, Any]):
    """A record's features. Its own type lets torch's `default_collate` batch features of unequal length."""


def _collate(items: Sequence[dict[str, Any]], **_: Any) -> dict[str, Any]:
    batch: dict[str, Any] = {}
    for name in dict.fromkeys(chain.from_iterable(items)):
        values = [item.get(name, []) for item in items]
        tensor = next((value for value in values if isinstance(value, torch.Tensor)), None)
        if tensor is not None:
            values = [
                tensor.new_empty(0) if isinstance(value, list) and not value else value for value in values
            ]
        forms = {(type(each), getattr(each, "shape", None), getattr(each, "dtype", None)) for each in values}
        batch[name] = values if len(forms) > 1 or isinstance(values[0], list) else default_collate(values)
    return batch


default_collate_fn_map[Record] = _collate


class TFRecordDataset(FileDataset):
    """The Examples in TFRecord files, given as a pattern, a folder, a file or a list of files.

    An item maps each feature's name to a list of bytes, an int64 tensor or a float32 tensor.
    `index` names DALI index files in the same ways; without it, each file is scanned once.
    """

    def __init__(
        self, source: Source, index: Source | None = None, transform: Transform | None = None
    ) -> None:
        super().__init__(transform)
        paths, compressed = records.select_shards(*find(source))
        self._files = files = MappedFiles(paths, compressed)
        self._indexes = None if index is None else match_indexes(paths, index)
        bounds = [self._find_bounds(number) + files.starts[number] for number in range(len(paths))]
        self._ends = np.cumsum([len(each) - 1 for each in bounds])
        # Each file has one bound more than it has records, so record i starts at _bounds[i + its file].
        self._bounds = np.concatenate(bounds)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_files" if key == "_region" else key: value for key, value in state.items()})

    def _find_bounds(self, number: int) -> np.ndarray:
        if self._indexes is None:
            return records.scan(self._files, number)
        bounds, size = read_index(self._indexes[number]), self._files.sizes[number]
        if bounds[-1] != size:
            raise self._bounds_error(
                number, f"its last record ends at byte {bounds[-1]}, but the file at byte {size}"
            )
        return bounds

    def _bounds_error(self, number: int, how: str) -> DataError:
        """The error for a shard that does not match its bounds. If the shard is damaged, the scan raises."""
        records.scan(self._files, number)
        return misfit(self._files.paths[number], self._indexes[number] if self._indexes else None, how)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def _sample_bytes(self) -> int:
        return sum(self._files.sizes) // max(len(self), 1)

    def _advise(self, start: int, stop: int, advice: int) -> None:
        first, last = self._ends.searchsorted((start, stop - 1), "right")
        self._files.advise(int(self._bounds[start + first]), int(self._bounds[stop + last]), advice)

    def _place(self, index: int) -> tuple[int, str]:
        number = int(self._ends.searchsorted(index, "right"))
        record = index - (self._ends[number - 1] if number else 0)
        return number, f"record {record} at byte {self._bounds[index + number] - self._files.starts[number]}"

    def _record_error(self, index: int, what: str) -> DataError:
        number, place = self._place(index)
        return DataError(f"{self._files.paths[number]}: {place} {what}.")

    def _read(self, indices: np.ndarray) -> list[dict[str, example.Raw]]:
        places = indices + self._ends.searchsorted(indices, "right")
        starts, ends = self._bounds[places], self._bounds[places + 1]
        self._files.prefetch(starts, ends - starts)
        data, header, parse = self._files.data, records.header, example.parse
        view = memoryview(data)
        parsed: list[dict[str, example.Raw]] = []
        for start, end in zip((starts + HEADER).tolist(), (ends - FOOTER).tolist(), strict=True):
            if data[start - HEADER : start] != header(end - start):
                number, place = self._place(indices[len(parsed)])
                raise self._bounds_error(number, f"{place} should have {end - start + HEADER + FOOTER} bytes")
            try:  # parse first: its copies load a long record into the cache faster than the checksum does
                features = parse(data, start, end)
            finally:
                stored = int.from_bytes(data[end : end + FOOTER], "little")
                if records.masked(crc32c(view[start:end])) != stored:
                    raise self._record_error(
                        indices[len(parsed)], "is damaged: its checksum is wrong"
                    ) from None
            parsed.append(features)
        return parsed

    def _columns(self, indices: np.ndarray) -> tuple[list[dict[str, example.Raw]], dict[str, Any]]:
        try:
            parsed = self._read(indices)
            names = dict.fromkeys(chain.from_iterable(parsed))
            return parsed, {name: example.column([each.get(name) for each in parsed]) for name in names}
        except example.Malformed as error:
            if len(indices) == 1:
                raise self._record_error(indices[0], f"is not a tf.train.Example: {error}") from None
        for alone in indices.reshape(-1, 1):  # one of them raises
            self._columns(alone)
        raise AssertionError("a batch is malformed, but none of its records")

    def _batch(self, indices: np.ndarray) -> dict[str, Any]:
        return self._columns(indices)[1]

    def _items(self, indices: np.ndarray) -> Iterable[Record]:
        parsed, columns = self._columns(indices)
        rows = {name: list(column) for name, column in columns.items()}
        return [
            Record({name: rows[name][place] if kind else [] for name, (kind, _) in each.items()})
            for place, each in enumerate(parsed)
        ]

    def _collate(self, items: list[Any]) -> Any:
        return _collate(items) if isinstance(items[0], dict) else default_collate(items)
