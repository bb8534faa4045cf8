"""The framing of TFRecord files, and DALI's index of it.

A record is: length (8 bytes), its checksum (4), payload, its checksum (4). The bounds of a file are the
offsets at which its records start, and then its size.
"""

import codecs
import io
import mmap
import os
import re
import struct
from array import array
from contextlib import closing, suppress
from functools import lru_cache

import numpy as np
from google_crc32c import value as crc32c

from rondel.data.files import DataError, Source, find, natural, some
from rondel.data.region import Region, inflate
from rondel.messages import say_once

HEADER, FOOTER = 12, 4
_INDEX_SUFFIXES = (".idx", ".index", ".tfindex")
_SHARD_NAME = re.compile(r"(\.tfrec(ords?)?|\.records?|\d-of-\d+)(\.gz|\.zz|\.zlib)?$", re.IGNORECASE)


def masked(crc: int | np.ndarray) -> int | np.ndarray:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@lru_cache(4096)
def header(length: int) -> bytes:
    return struct.pack("<QI", length, masked(crc32c(length.to_bytes(8, "little"))))


def _is_header(head: bytes) -> bool:
    return head == header(int.from_bytes(head[:8], "little"))


def sort_out(paths: list[str], named: bool) -> tuple[list[str], set[str]]:
    """Return the TFRecord files among `paths`, and those of them that are compressed."""
    compressed, odd = set(), set()
    for path in paths:
        with open(path, "rb") as file:
            head = file.read(HEADER)
        # The checksum comes first: a plain file may start with the same two bytes as a compressed one.
        if not _is_header(head) and _is_compressed(head):
            compressed.add(path)
            # If a damaged file turns out to be a shard, reading it raises the error again.
            with suppress(DataError), closing(inflate(path)) as pieces:
                head = next(filter(None, pieces), b"")[:HEADER]
        if not _is_header(head):
            odd.add(path)
    if named:
        return paths, compressed
    # A file that is named like a shard is a shard, however it starts: damage must not pass for a stray.
    families = {_family(path) for path in paths if path not in odd}
    strays = {path for path in odd if _family(path) not in families and not _SHARD_NAME.search(path)}
    shards = [path for path in paths if path not in strays]
    if not shards:
        raise DataError(f"No TFRecord files among {some(paths)}: none has a valid record header at byte 0.")
    skipped = [path for path in paths if path in strays and not path.lower().endswith(_INDEX_SUFFIXES)]
    if skipped:
        say_once(f"skipping files that hold no TFRecord data: {some(skipped)}")
    return shards, compressed - strays


def _is_compressed(head: bytes) -> bool:
    zlib = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2], "big") % 31 == 0
    return zlib or head.startswith(b"\x1f\x8b")


def _family(path: str) -> str:
    return re.sub(r"\d+", "0", os.path.basename(path).casefold())


def scan(region: Region, number: int) -> np.ndarray:
    """Find the bounds of a file by stepping from header to header."""
    data, base, size = region.data, region.starts[number], region.sizes[number]
    # With long records, reading ahead would fetch the whole file for the sake of its headers.
    sparse = size > HEADER and int.from_bytes(data[base : base + 8], "little") > 4 * mmap.PAGESIZE
    if sparse:
        data.madvise(mmap.MADV_RANDOM, base, size)
    bounds, at = array("q", [0]), 0
    while at < size:
        head = data[base + at : base + at + HEADER]
        length = int.from_bytes(head[:8], "little")
        end = at + HEADER + length + FOOTER
        if end > size or head != header(length):
            cut = at + HEADER > size or head == header(length)
            fault = f"is cut short: the file ends at byte {size}" if cut else "has a damaged header"
            raise DataError(f"{region.paths[number]}: record {len(bounds) - 1} at byte {at} {fault}.")
        bounds.append(at := end)
    if sparse:
        data.madvise(mmap.MADV_NORMAL, base, size)
    return np.frombuffer(bounds, np.int64)


def format_index(bounds: np.ndarray) -> str:
    return "".join(map("{} {}\n".format, bounds[:-1].tolist(), np.diff(bounds).tolist()))


def read_index(path: str) -> np.ndarray:
    """Return the bounds that an index states: one line of `offset size` for each record."""
    with open(path, "rb") as file:
        raw = file.read()
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's `>` writes these
    text = raw.decode("utf-16" if wide else "utf-8-sig", "replace")
    # What tools write is read at once. Anything else, and any fault, goes line by line.
    if re.match("[0-9]", text) and not raw.translate(None, b"0123456789 \r\n"):
        with suppress(ValueError):
            offsets, sizes = np.loadtxt(io.StringIO(text, None), np.int64, ndmin=2).T
            bounds = np.append(0, offsets + sizes)
            if (
                (offsets == bounds[:-1]).all()
                and (np.diff(bounds) >= HEADER + FOOTER).all()
                and bounds.min() == 0
            ):
                return bounds
    ends = [0]
    for number, line in enumerate(text.splitlines(), 1):
        if not (words := line.partition("#")[0].strip(" \t\xa0\x1a\ufeff")):
            continue
        match = re.fullmatch(r"([0-9]{1,18})\s+([0-9]{1,18})", words)
        if not match or int(match[1]) != ends[-1] or int(match[2]) < HEADER + FOOTER:
            raise DataError(
                f"{path}, line {number}: expected the offset {ends[-1]} and a size of 16 or more, "
                f"found {line[:60]!r}. Write the index again with `rondel index`."
            )
        ends.append(ends[-1] + int(match[2]))
    return np.array(ends, np.int64)


def match_indexes(shards: list[str], source: Source) -> list[str]:
    """Return each shard's index: the one with its name, or else the one at its place in the order."""
    found, named = find(source)
    if not named:
        # In a folder of its own an index may have any name. Beside its shard it needs a suffix.
        found = natural(set(found) - set(shards))
        suffixed = [path for path in found if path.lower().endswith(_INDEX_SUFFIXES)]
        found = suffixed or found
        by_name: dict[str, list[str]] = {}
        for path in found:
            name = os.path.basename(path).casefold()
            by_name.setdefault(os.path.splitext(name)[0] if suffixed else name, []).append(path)
        names = [os.path.basename(path).casefold() for path in shards]
        matches = [by_name.get(name) or by_name.get(os.path.splitext(name)[0], []) for name in names]
        if all(len(match) == 1 for match in matches):
            return [match[0] for match in matches]
        if any(matches) and not all(matches):
            missing = [path for path, match in zip(shards, matches, strict=True) if not match]
            raise DataError(f"No index for {some(missing)}. Write one with `rondel index`.")
    if len(found) != len(shards):
        raise DataError(
            f"{len(found)} indexes ({some(found)}) do not pair with {len(shards)} shards ({some(shards)}). "
            "Give each shard one, or write them with `rondel index`."
        )
    return found
