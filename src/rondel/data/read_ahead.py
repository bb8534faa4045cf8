"""Fetches the runs that shuffle="blocks" is about to read, and lets go of those that it has read.

The runs lie in the page cache, which the ranks and workers of a host share. Each lane has its current run
there and the next, so a host holds two windows at most.
"""

import mmap
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import chain
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from rondel.data.dataset import FileDataset
from rondel.data.mapped_files import MADV_POPULATE_READ
from rondel.data.order import MAX_WINDOW, Blocks, EpochPlan, keys
from rondel.data.picture_files import PictureFiles
from rondel.data.reader import Reader
from rondel.data.subsets import unwrap

_WINDOW, _WINDOW_BYTES = 256, 128 << 20
_RUN_SAMPLES = 64  # where the size of a sample is not known
_THREADS = 2
_RUNS_A_TASK = 8
_SPARSEST = 16  # for a Subset with fewer than one sample in this many, single reads are faster
_DONE = mmap.MADV_DONTNEED  # unmaps the pages, which makes them the first that the kernel takes back

Run = tuple[int, int]  # its first sample, and the one after its last
Span = tuple[FileDataset, int, int]


def _spans(dataset: Any, start: int, stop: int) -> Iterator[Span]:
    """The parts of rondel's datasets that hold the samples `[start, stop)` of `dataset`."""
    if isinstance(dataset, FileDataset) and start < stop:
        yield dataset, start, stop
    elif isinstance(dataset, ConcatDataset):
        for part, first, end in zip(
            dataset.datasets, [0, *dataset.cumulative_sizes], dataset.cumulative_sizes, strict=False
        ):
            yield from _spans(part, max(start - first, 0), min(stop, end) - first)


def default_blocks(dataset: Any) -> Blocks:
    inner = unwrap(dataset)[0]
    parts = [part for part, _, _ in _spans(inner, 0, len(inner))]
    # Folders are sorted by class. With fewer runs than classes, long stretches would lack some classes.
    classes = sum(len(part.classes) for part in parts if isinstance(part, PictureFiles))
    window = min(max(_WINDOW, 4 * classes), MAX_WINDOW)
    stored = sum(part._sample_bytes() * len(part) for part in parts)
    return Blocks(
        max(_WINDOW_BYTES // window * len(dataset) // stored, 1) if stored else _RUN_SAMPLES, window
    )


def _advise(spans: list[Span], *advices: int) -> None:
    for advice in advices:
        for dataset, start, stop in spans:
            dataset._advise(start, stop, advice)


class ReadAhead:
    """For one loop. With workers the rank only has the runs read, and does not map them or wait for them."""

    def __init__(self, reader: Reader, plan: EpochPlan, blocks: Blocks, epoch: int, *, mapping: bool) -> None:
        self._reader, self._plan, self._blocks, self._epoch = reader, plan, blocks, epoch
        self._loading = (mmap.MADV_WILLNEED, MADV_POPULATE_READ)[: 1 + mapping]
        self._threads = ThreadPoolExecutor(_THREADS, "rondel-read-ahead")
        self._runs: dict[Run, tuple[list[Span], Future[None]]] = {}
        self._lanes: np.ndarray | None = None
        self._until = 0

    def _between(self, lanes: np.ndarray, first: int, last: int) -> list[Run]:
        """The runs that `lanes` read between two positions, soonest first, on into the next epoch."""
        (size, window), length = self._blocks, self._plan.length
        runs = list[Run]()
        for epoch, offset in (self._epoch, 0), (self._epoch + 1, length):
            low, high = max(first - offset, 0) // window, min((last - offset) // window + 1, length // window)
            positions = (np.arange(low // size * size, high, size)[:, None] * window + lanes).ravel()
            starts, sizes = self._blocks.runs(positions, length, keys(self._plan.seed, epoch))
            runs += zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
        return runs

    def _spans_of(self, start: int, stop: int) -> list[Span]:
        length, spans = self._plan.length, list[Span]()
        for first, end in (start, min(stop, length)), (0, stop - length):
            if first < end:
                low, high = self._reader.stored_at(np.array([first, end - 1])).tolist()
                if high - low < _SPARSEST * (end - first):
                    spans += _spans(self._reader.dataset, low, high + 1)
        return spans

    def reach(self, position: int) -> None:
        """Call this before reading the step at `position`."""
        if position < self._until:
            return
        plan, steps = self._plan, self._plan.steps(position)
        if self._lanes is None:
            enough = steps[: 8 + 8 * self._blocks.window // steps.step]
            self._lanes = np.unique(plan.positions(enough) % self._blocks.window)
        window = self._blocks.size * self._blocks.window
        self._until = (position // window + 1) * window - steps.step + 1  # a step that enters the next window
        wanted = self._between(self._lanes, position, position + max(window, 4 * steps.step))
        done = [span for run in self._runs.keys() - wanted for span in self._runs.pop(run)[0]]
        self._threads.submit(_advise, done, _DONE)
        new = [run for run in wanted if run not in self._runs]
        for at in range(0, len(new), _RUNS_A_TASK):
            spans = {run: self._spans_of(*run) for run in new[at : at + _RUNS_A_TASK]}
            task = self._threads.submit(_advise, list(chain(*spans.values())), *self._loading)
            self._runs |= {run: (each, task) for run, each in spans.items()}
        if MADV_POPULATE_READ in self._loading:  # overtaking the threads would break up their reads
            # Errors stay in the tasks: a damaged file is reported at its batch.
            wait({self._runs[run][1] for run in self._between(self._lanes, position, position + steps.step)})

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
