"""Reads the batches of a map-style dataset, with workers for as long as their copy of it is up to date."""

from collections.abc import Callable, Iterator
from typing import Any

from rondel.data.changes import Snapshot
from rondel.data.options import Options
from rondel.data.order import EpochPlan, Step
from rondel.data.reader import Draw, Reader
from rondel.data.workers import WorkerInfo, Workers


class Source:
    def __init__(self, dataset: Any, options: Options) -> None:
        self._dataset, self.options = dataset, options
        self.reader = Reader(dataset, options)
        self._snapshot = self._take_snapshot()
        self.workers: Workers | None = None

    def _take_snapshot(self) -> Snapshot:
        return Snapshot(
            self._dataset, self.options.collate_fn, thorough=bool(self.options.persistent_workers)
        )

    def serves(self, dataset: Any, options: Options) -> bool:
        """Whether it can begin another loop. If not, what it has read ahead may be stale too."""
        keep = options.persistent_workers
        if dataset is not self._dataset or options != self.options or keep is False:
            return False
        return (keep or not self._snapshot.partial) and self._snapshot.matches(self._take_snapshot())

    def read(self, plan: EpochPlan, task: Step | Draw, onward: Callable[[], Iterator[Any]]) -> Any:
        """`onward()` gives `task` and those that will follow it."""
        if not self.options.num_workers:
            return self.reader.read(task)
        if not (self.workers and self.workers.close.still_active()):
            infos = WorkerInfo.all(self.options.num_workers, self._dataset, plan.seed, plan.rank)
            self.workers = Workers(self.reader.read, infos, self.options, plan.rank)
        expected = self.workers.next_task
        if expected is not task and (isinstance(task, Draw) or expected != task):
            self.workers.start(onward())
        return self.workers.read()

    def close(self) -> None:
        if self.workers:
            self.workers.close()
