"""Reads the batches of a map-style dataset, and decides whether its workers outlive a loop.

A worker has a copy of the dataset as it was at the fork. Nothing can tell whether a user's code would now
give other samples, so each loop has new workers, unless there is no such code or the user asks to keep them.
"""

import operator
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

from rondel.data.dataset import FileDataset
from rondel.data.options import Options
from rondel.data.order import EpochPlan, Step
from rondel.data.reader import Draw, Reader
from rondel.data.subsets import is_fixed, unwrap
from rondel.data.workers import WorkerInfo, Workers


def _has_no_user_code(dataset: Any, options: Options) -> bool:
    inner, subsets = unwrap(dataset)
    if not (isinstance(inner, FileDataset) and type(inner).__module__.startswith("rondel.data.")):
        return False
    hooks = inner.transform, options.collate_fn, options.worker_init_fn
    return all(hook is None for hook in hooks) and all(map(is_fixed, subsets))


def _parts(dataset: Any) -> list[Any]:
    """All that can be replaced in a dataset with no user code."""
    inner, subsets = unwrap(dataset)
    transform = inner.transform if isinstance(inner, FileDataset) else None
    return [dataset, inner, transform, *(subset.indices for subset in subsets)]


class Source:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.workers: Workers | None = None
        self._reader: Reader | None = None
        self._parts: list[Any] = []
        self._length, self._lasting = 0, False

    def begin_loop(self, dataset: Any, length: int) -> None:
        parts, keep = _parts(dataset), self.options.persistent_workers
        same = (length, len(parts)) == (self._length, len(self._parts))
        if not (self._lasting and same and all(map(operator.is_, parts, self._parts))):
            self.close()
        self._parts, self._length = parts, length
        self._lasting = _has_no_user_code(dataset, self.options) if keep is None else keep

    def end_loop(self) -> None:
        if not self._lasting:
            self.close()

    @property
    def reader(self) -> Reader:
        self._reader = self._reader or Reader(self._parts[0], self.options)
        return self._reader

    def read(self, plan: EpochPlan, task: Step | Draw, onward: Callable[[Any], Iterator[Any]]) -> Any:
        """`onward(task)` gives `task` and those that will follow it."""
        if not self.options.num_workers:
            return self.reader.read(task)
        if not (self.workers and self.workers.close.still_active()):
            infos = WorkerInfo.all(self.options.num_workers, self._parts[0], plan.seed, task.epoch, plan.rank)
            self.workers = Workers(self.reader.read, infos, self.options, plan.rank)
        expected = self.workers.next_task
        if expected is not task and (isinstance(task, Draw) or expected != task):
            tasks = onward(task)
            self.workers.start(tasks if self._lasting else takewhile(lambda t: t.epoch == task.epoch, tasks))
        return self.workers.read()

    def close(self) -> None:
        if self.workers:
            self.workers.close()
        self.workers = self._reader = None
