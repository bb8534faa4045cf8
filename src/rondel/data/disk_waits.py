"""Notices when a full shuffle keeps the training loop waiting for the disk."""

import time
from contextlib import suppress

import psutil

from rondel.data.dataset import FileDataset
from rondel.data.source import Source
from rondel.text.messages import say_once

_SECONDS = 2.0  # of waiting, between two checks
_LEAST_SHARE = 0.2  # of the loop's time
_LARGE_SAMPLE = 256 << 10  # a disk reads these about as fast at random as in order


def _bytes_read(source: Source) -> int:
    total = 0
    with suppress(psutil.Error, AttributeError):  # a worker has ended; or no I/O accounting
        for pid in source.workers.pids if source.workers else [None]:
            total += psutil.Process(pid).io_counters().read_bytes
    return total


class DiskWatch:
    def __init__(self) -> None:
        self._began, self._waited, self._samples = time.perf_counter(), 0.0, 0
        self._read: int | None = None

    def count(self, source: Source, seconds: float, samples: int) -> None:
        """The loop has waited for `seconds` to get `samples`."""
        self._waited += seconds
        self._samples += samples
        if self._waited < _SECONDS or not isinstance(dataset := source.reader.dataset, FileDataset):
            return
        now, read, size = time.perf_counter(), _bytes_read(source), dataset._sample_bytes()
        from_disk = self._read is not None and read - self._read > self._samples * size / 2
        if from_disk and size < _LARGE_SAMPLE and self._waited > _LEAST_SHARE * (now - self._began):
            say_once(
                "training waits for the disk, which reads shuffled samples slowly. If the data is larger "
                'than memory, Loader(..., shuffle="blocks") is faster.'
            )
        self._began, self._waited, self._samples, self._read = now, 0.0, 0, read
