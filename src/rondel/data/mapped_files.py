"""Many files as one read-only range of memory.

    | file 0 ... pad | file 1 ... pad | ...        each starts on 2 MiB, so that huge pages can back it

So one NumPy call can gather a batch from any number of files, no descriptor stays open, and all processes
of a host share the page cache's copy. Compressed files are unpacked into one unnamed temporary file, which
is mapped in their place. A file and its padding are one mapping, so reading the padding raises SIGBUS.
"""

import ctypes
import errno
import mmap
import os
import resource
import tempfile
import zlib
from bisect import bisect_right
from collections.abc import Collection, Generator
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from rondel.data.files import DataError, some
from rondel.text.messages import say_once

# Linux allows a process 65530 mappings unless vm.max_map_count says otherwise.
_MAX_FILES = 50_000
_MAP_FIXED = 0x10
MADV_POPULATE_READ = 22  # Linux 5.14
_CHUNK = 1 << 20
_HUGE_PAGE = 2 << 20
# The kernel cuts one MADV_WILLNEED down to what the device reads at a time, which is 128 KiB or more.
_REQUEST = 128 << 10
_map = ctypes.CDLL(None, use_errno=True).mmap
_map.restype = ctypes.c_void_p
_map.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_madvise = ctypes.CDLL(None).madvise  # mmap.madvise would hold the GIL while the disk is read
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def inflate(path: str) -> Generator[bytes, None, None]:
    """Yield the contents of a gzip or zlib file, through all its members, a bounded piece at a time."""
    with open(path, "rb") as file:
        try:
            packed = file.read(_CHUNK)
            while packed:
                member = zlib.decompressobj(32 + zlib.MAX_WBITS)
                while not member.eof:
                    packed = packed or file.read(_CHUNK)
                    piece = member.decompress(packed, _CHUNK)
                    if not (packed or piece or member.eof):
                        raise zlib.error("it is cut short")
                    packed = member.unused_data or member.unconsumed_tail
                    yield piece
                packed = packed or file.read(_CHUNK)
        except zlib.error as error:
            raise DataError(f"{path} cannot be unpacked, by byte {file.tell()}: {error}.") from None


def _spool(path: str, spool: IO[bytes]) -> tuple[int, int]:
    """Unpack `path` onto the next page of `spool`, and return its offset and size there."""
    start = spool.seek(_padded(spool.tell()))
    for piece in inflate(path):
        try:
            spool.write(piece)
            spool.flush()
        except OSError as error:
            where = f"while unpacking {path} under {tempfile.gettempdir()}"
            raise OSError(error.errno, f"{error.strerror} {where}. Set TMPDIR to a larger disk.") from None
    return start, spool.tell() - start


def _padded(size: int) -> int:
    return -(-size // _HUGE_PAGE) * _HUGE_PAGE


def _map_at(address: int, size: int, file: IO[bytes], offset: int, path: str) -> None:
    flags = mmap.MAP_SHARED | _MAP_FIXED
    if _map(address, _padded(size), mmap.PROT_READ, flags, file.fileno(), offset) != address:
        code = ctypes.get_errno()
        advice = " All datasets together may have more files than vm.max_map_count allows. Join some."
        text = f"Cannot map the file into memory: {os.strerror(code)}.{advice * (code == errno.ENOMEM)}"
        raise OSError(code, text, path)


class MappedFiles:
    """File `i` is `data[starts[i] : starts[i] + sizes[i]]`. A pickle holds the paths and maps them again."""

    def __init__(self, paths: list[str], compressed: Collection[str] = ()) -> None:
        if len(paths) > _MAX_FILES:
            raise DataError(
                f"{len(paths)} files ({some(paths)}) are over the limit of {_MAX_FILES}. Join some."
            )
        self.paths = paths
        self._compressed = compressed
        self._disk_reads = -1
        with ExitStack() as stack:
            if compressed:
                say_once(
                    f"unpacking compressed shards under {tempfile.gettempdir()} (TMPDIR) for random access"
                )
                spool = stack.enter_context(tempfile.TemporaryFile())
            spans = [
                _spool(path, spool) if path in compressed else (0, os.path.getsize(path)) for path in paths
            ]
            self.sizes = [size for _, size in spans]
            self.starts = np.cumsum([0, *map(_padded, self.sizes)]).tolist()
            # A read-only reservation costs no memory. Closing it also unmaps the files laid over it.
            self.data = mmap.mmap(-1, self.starts[-1] + _HUGE_PAGE, mmap.MAP_PRIVATE, mmap.PROT_READ)
            self._base = np.frombuffer(self.data, np.uint8).ctypes.data
            for path, start, (offset, size) in zip(paths, self.starts, spans, strict=False):
                with open(path, "rb") as file:
                    if size:
                        _map_at(self._base + start, size, spool if path in compressed else file, offset, path)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.paths, self._compressed, self.sizes

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        paths, compressed, sizes = state
        MappedFiles.__init__(self, paths, compressed)
        for path, was, now in zip(paths, sizes, self.sizes, strict=True):
            if was != now:
                raise DataError(f"{path} has changed from {was} to {now} bytes. Build the dataset again.")

    def view(self, number: int) -> memoryview:
        return memoryview(self.data)[self.starts[number] : self.starts[number] + self.sizes[number]]

    def advise(self, start: int, stop: int, advice: int) -> None:
        """madvise for the files' bytes in `data[start:stop]`. Reads are right whether or not it is heeded."""
        for number in range(bisect_right(self.starts, start) - 1, bisect_right(self.starts, stop - 1)):
            first = max(start, self.starts[number]) & -mmap.PAGESIZE
            last = min(stop, self.starts[number] + self.sizes[number])
            step = _REQUEST if advice == mmap.MADV_WILLNEED else max(last - first, 1)
            for at in range(first, last, step):
                _madvise(self._base + at, min(step, last - at), advice)

    def prefetch(self, starts: np.ndarray, sizes: np.ndarray | int) -> None:
        """While reads miss the page cache, ask the kernel for a whole batch at once (MADV_WILLNEED).

        Page faults alone would fetch one piece at a time, each with read-ahead that is not needed.
        """
        usage = resource.getrusage(resource.RUSAGE_THREAD)
        before, self._disk_reads = self._disk_reads, usage.ru_inblock + usage.ru_majflt
        if before == self._disk_reads:
            return
        ends = starts + sizes
        if (starts[1:] == ends[:-1]).all():  # in file order, the kernel's own read-ahead does better
            return
        for start, end in zip((starts & -mmap.PAGESIZE).tolist(), ends.tolist(), strict=True):
            self.data.madvise(mmap.MADV_WILLNEED, start, end - start)
