"""Tar shards in WebDataset's convention, as a dataset with random access."""

import json
import os
import struct
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np

from rondel.data import tar_index
from rondel.data.dataset import FileDataset, Transform
from rondel.data.files import DataError, Source, find_ending
from rondel.data.indexes import match_indexes, misfit
from rondel.data.mapped_files import MappedFiles
from rondel.data.tar_index import BLOCK, HEAD

_BOUNDS = struct.Struct("<2Q")


class TarDataset(FileDataset):
    """The samples in tar files, given as a pattern, a folder, a file or a list of files.

    Neighbouring members whose names agree up to the first dot are one sample. An item maps "__key__" to that
    part of the name, and each member's extension to its bytes. `index` names the files that `rondel index`
    has written, in the same ways; without it, each shard is scanned once.
    """

    def __init__(
        self, source: Source, index: Source | None = None, transform: Transform | None = None
    ) -> None:
        super().__init__(transform)
        paths = find_ending(source, *tar_index.SUFFIXES)
        self._files = MappedFiles(paths, tar_index.compressed_among(paths))
        numbers = range(len(paths))
        self._stored = None if index is None else MappedFiles(match_indexes(paths, index))
        self._built = [] if self._stored else [tar_index.build(self._files, number) for number in numbers]
        counts = np.array([self._count(number) for number in numbers])
        self._ends = counts.cumsum()
        self._firsts = self._ends - counts

    def _count(self, number: int) -> int:
        if not self._stored:
            return tar_index.count(self._built[number])
        # Not through the mapping, whose first page fault would read far ahead.
        with open(self._stored.paths[number], "rb", buffering=0) as file:
            magic, version, size, count = HEAD.unpack(file.read(HEAD.size).ljust(HEAD.size))
            length = self._stored.sizes[number]
            last = os.pread(file.fileno(), 8, min(HEAD.size + 8 * count, length))
        if magic != tar_index.MAGIC:
            raise self._misfit(number, f"it starts with {magic!r} at byte 0, and is no index of a tar file")
        if version != tar_index.VERSION:
            raise self._misfit(number, f"it has version {version}, and this rondel reads {tar_index.VERSION}")
        if last != length.to_bytes(8, "little"):
            raise self._misfit(number, f"it is damaged or cut short, and ends at byte {length}")
        if size != self._files.sizes[number]:
            raise self._misfit(number, f"it is of a shard of {size} bytes, not {self._files.sizes[number]}")
        return count

    def _misfit(self, number: int, how: str) -> DataError:
        """The error for a shard that does not match its index. If the shard is damaged, the scan raises."""
        tar_index.build(self._files, number)
        return misfit(self._files.paths[number], self._stored.paths[number] if self._stored else None, how)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def _entry(self, number: int, sample: int) -> tuple[bytes, bytes]:
        """A sample's checksum and text in its shard's index."""
        index = self._stored.view(number) if self._stored else self._built[number]
        start, stop = _BOUNDS.unpack_from(index, HEAD.size + 8 * sample)
        entry = bytes(index[start:stop])
        return entry[:4], entry[4:]

    def _locate(self, indices: np.ndarray) -> Iterable[tuple[int, int]]:
        numbers = self._ends.searchsorted(indices, "right")
        return zip(numbers.tolist(), (indices - self._firsts[numbers]).tolist(), strict=True)

    def _span(self, number: int, members: dict[str, list[int]]) -> tuple[int, int]:
        """Where a sample's headers and members lie in the mapping of all shards."""
        (first, _), (last, size) = min(members.values()), max(members.values())
        start, limit = self._files.starts[number], self._files.sizes[number]
        if not BLOCK <= first <= last + size <= limit:
            raise ValueError("outside the shard")
        return start + first - BLOCK, start + last + size

    def _parse(self, number: int, sample: int) -> tuple[str, dict[str, list[int]], tuple[int, int]]:
        try:
            key, members = json.loads(self._entry(number, sample)[1].decode())
            return key, members, self._span(number, members)
        except (ValueError, TypeError, AttributeError):
            raise self._misfit(number, f"the entry of sample {sample} is damaged") from None

    def _sample_bytes(self) -> int:
        return sum(self._files.sizes) // max(len(self), 1)

    def _advise(self, start: int, stop: int, advice: int) -> None:
        first, last = (self._parse(*place)[2] for place in self._locate(np.array([start, stop - 1])))
        self._files.advise(first[0], last[1], advice)

    def _items(self, indices: np.ndarray) -> Iterable[dict[str, Any]]:
        places = list(self._locate(indices))
        parsed = [self._parse(*place) for place in places]
        starts, stops = np.array([span for _, _, span in parsed]).T
        self._files.prefetch(starts, stops - starts)
        for (number, sample), (key, members, _) in zip(places, parsed, strict=True):
            shard, (stored, text) = self._files.view(number), self._entry(number, sample)
            if tar_index.checksum(text, shard, members) != stored:
                at = min(members.values())[0] - BLOCK
                raise self._misfit(
                    number, f"sample {sample} at byte {at} is not the {key!r} that was indexed"
                )
            yield {"__key__": key} | {
                name: bytes(shard[at : at + size]) for name, (at, size) in members.items()
            }

    def _batch(self, indices: np.ndarray) -> dict[str, list[Any]]:
        items = list(self._items(indices))
        return {
            name: [item.get(name) for item in items] for name in dict.fromkeys(chain.from_iterable(items))
        }
