"""Finds the samples of a tar shard, and gives them the form in which `rondel index` stores them.

    | "rondtar" | version: 1 byte | shard's size | n | n + 1 bounds | n entries |

Numbers are little-endian, of 8 bytes. Entry i lies from bound i to bound i + 1, which count from the start of
the index. It is a CRC32C of 4 bytes, and then the JSON text `[key, {extension: [offset, size], ...}]`. The
checksum covers the text, and the 512 bytes of header before each member. Nothing has to be parsed up front.
"""

import io
import json
import re
import struct
import tarfile
from itertools import accumulate
from typing import Any

from google_crc32c import value as crc32c

from rondel.data.files import DataError
from rondel.data.mapped_files import MappedFiles

MAGIC, VERSION = b"rondtar", 1
HEAD = struct.Struct("<7sBQQ")
BLOCK = tarfile.BLOCKSIZE
SUFFIXES = ".tar", ".tar.gz", ".tgz"
# WebDataset's convention: the key ends at the first dot of the file's name, and __names__ are not data.
_MEMBER = re.compile(r"(?!__[^/]*__(?:$|/))((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_NOT_ZERO = re.compile(rb"[^\0]")


def compressed_among(paths: list[str]) -> set[str]:
    def is_gzip(path: str) -> bool:
        with open(path, "rb", buffering=0) as file:
            return file.read(3) == b"\x1f\x8b\x08"

    return set(filter(is_gzip, paths))


def checksum(text: bytes, shard: memoryview, members: dict[str, list[int]]) -> bytes:
    headers = [shard[offset - BLOCK : offset] for offset, _ in members.values()]
    return crc32c(b"".join([text, *headers])).to_bytes(4, "little")


class _File(io.BytesIO):
    """Memory as a file. BytesIO alone would copy it."""

    def __init__(self, data: memoryview) -> None:
        self._data = data

    def read(self, size: Any = None) -> bytes:
        piece = bytes(self._data[self.tell() :][:size])
        self.seek(len(piece), io.SEEK_CUR)
        return piece


def _members(shard: memoryview, path: str) -> list[tarfile.TarInfo]:
    members, end = [], 0
    try:
        with tarfile.open(fileobj=_File(shard), mode="r:", encoding="utf-8") as archive:
            for member in archive:
                members.append(member)
                if member.size < 0 or archive.offset <= end:
                    raise ValueError("a size is negative")
                if archive.offset > len(shard):
                    raise DataError(
                        f"{path} is cut short: it ends at byte {len(shard)}, inside {member.name}."
                    )
                end = archive.offset
    except DataError:
        raise
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise DataError(f"{path} has no sound tar header at byte {end}: {error}.") from None
    # tarfile takes a damaged header, or the end of the file, for the end of the archive.
    if stray := _NOT_ZERO.search(shard, end):
        at = stray.start() // BLOCK * BLOCK
        raise DataError(f"{path} has a damaged header, or a second archive, at byte {at}.")
    if len(shard) - end < BLOCK:
        raise DataError(f"{path} is cut short: it ends at byte {len(shard)}, with no end-of-archive mark.")
    return members


def _samples(shard: memoryview, path: str) -> list[tuple[str, dict[str, list[int]]]]:
    samples: list[tuple[str, dict[str, list[int]]]] = []
    earlier: dict[str, dict[str, list[int]]] = {}
    for member in _members(shard, path):
        if member.isdir() or not (match := _MEMBER.fullmatch(member.name)):
            continue
        key, extension = match[1], match[2].lower()
        where = f"{path}: {member.name} at byte {member.offset}"
        if not member.isreg() or member.issparse():
            raise DataError(f"{where} is no plain file. Pack with tar --dereference --hard-dereference.")
        if not samples or samples[-1][0] != key:
            if key in earlier and extension not in earlier[key]:
                raise DataError(f"{where} lies apart from the rest of its sample. Pack with tar --sort=name.")
            earlier[key] = {}
            samples.append((key, earlier[key]))
        if extension in earlier[key]:
            raise DataError(f"{where} is the second .{extension} of its sample. Give it a key of its own.")
        earlier[key][extension] = [member.offset_data, member.size]
    return samples


def build(files: MappedFiles, number: int) -> bytes:
    shard = files.view(number)
    entries = []
    for key, members in _samples(shard, files.paths[number]):
        text = json.dumps([key, members], separators=(",", ":")).encode()
        entries.append(checksum(text, shard, members) + text)
    bounds = accumulate(map(len, entries), initial=HEAD.size + 8 * (len(entries) + 1))
    head = HEAD.pack(MAGIC, VERSION, len(shard), len(entries))
    return b"".join([head, struct.pack(f"<{len(entries) + 1}Q", *bounds), *entries])


def count(index: bytes | memoryview) -> int:
    return HEAD.unpack_from(index)[3]
