"""The framing of TFRecord files.

A record is: length (8 bytes), its checksum (4), payload, its checksum (4). The bounds of a file are the
offsets at which its records start, and then its size.
"""

import mmap
import os
import re
import struct
from array import array
from contextlib import closing, suppress
from functools import lru_cache

import numpy as np
from google_crc32c import value as crc32c

from rondel.data.files import DataError, some
from rondel.data.mapped_files import MappedFiles, inflate
from rondel.text.messages import say_once

HEADER, FOOTER = 12, 4
INDEX_SUFFIXES = (".idx", ".index", ".tfindex")
_SHARD_NAME = re.compile(r"(\.tfrec(ords?)?|\.records?|\d-of-\d+)(\.gz|\.zz|\.zlib)?$", re.IGNORECASE)


def masked(crc: int | np.ndarray) -> int | np.ndarray:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@lru_cache(4096)
def header(length: int) -> bytes:
    return struct.pack("<QI", length, masked(crc32c(length.to_bytes(8, "little"))))


def _is_header(head: bytes) -> bool:
    return head == header(int.from_bytes(head[:8], "little"))


def select_shards(paths: list[str], named: bool) -> tuple[list[str], set[str]]:
    """Return the TFRecord files among `paths`, and those of them that are compressed."""
    compressed, odd = set(), set()
    for path in paths:
        with open(path, "rb") as file:
            head = file.read(HEADER)
        # The checksum comes first: a plain file may start with the same two bytes as a compressed one.
        if not _is_header(head) and _is_compressed(head):
            compressed.add(path)
            # The error is raised again when the file is read, if it turns out to be a shard.
            with suppress(DataError), closing(inflate(path)) as pieces:
                head = next(filter(None, pieces), b"")[:HEADER]
        if not _is_header(head):
            odd.add(path)
    if named:
        return paths, compressed
    # A file that is named like a shard is a shard, however it starts: a damaged one must not be skipped.
    families = {_family(path) for path in paths if path not in odd}
    strays = {path for path in odd if _family(path) not in families and not _SHARD_NAME.search(path)}
    shards = [path for path in paths if path not in strays]
    if not shards:
        raise DataError(f"No TFRecord files among {some(paths)}: none has a valid record header at byte 0.")
    skipped = [path for path in paths if path in strays and not path.lower().endswith(INDEX_SUFFIXES)]
    if skipped:
        say_once(f"skipping files that hold no TFRecord data: {some(skipped)}")
    return shards, compressed - strays


def _is_compressed(head: bytes) -> bool:
    zlib = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2], "big") % 31 == 0
    return zlib or head.startswith(b"\x1f\x8b")


def _family(path: str) -> str:
    return re.sub(r"\d+", "0", os.path.basename(path).casefold())


def scan(files: MappedFiles, number: int) -> np.ndarray:
    """Find the bounds of a file by stepping from header to header."""
    data, base, size = files.data, files.starts[number], files.sizes[number]
    # With long records, reading ahead would fetch the whole file for the sake of its headers.
    sparse = size > HEADER and int.from_bytes(data[base : base + 8], "little") > 4 * mmap.PAGESIZE
    if sparse:
        data.madvise(mmap.MADV_RANDOM, base, size)
    bounds, at = array("q", [0]), 0
    while at < size:
        head = data[base + at : base + min(at + HEADER, size)]
        length = int.from_bytes(head[:8], "little")
        end = at + HEADER + length + FOOTER
        if end > size or head != header(length):
            cut = at + HEADER > size or head == header(length)
            fault = f"is cut short: the file ends at byte {size}" if cut else "has a damaged header"
            raise DataError(f"{files.paths[number]}: record {len(bounds) - 1} at byte {at} {fault}.")
        bounds.append(at := end)
    if sparse:
        data.madvise(mmap.MADV_NORMAL, base, size)
    return np.frombuffer(bounds, np.int64)
