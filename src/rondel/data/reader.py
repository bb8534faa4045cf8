"""Reads the batch of a step, in a worker or in the rank itself."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from rondel.data.dataset import FileDataset
from rondel.data.order import Step, keys
from rondel.data.seeding import Seeder
from rondel.data.subsets import resolve, unwrap

Collate = Callable[[list[Any]], Any]
# Indices are worked out for about this many samples at a time, which spreads the cost of NumPy's calls.
_BLOCK = 16384


class Reader:
    def __init__(self, dataset: Any, collate_fn: Collate | None, *, in_worker: bool) -> None:
        self._dataset, self._subsets = unwrap(dataset)
        self._collate_fn = collate_fn
        # A subclass with its own __getitem__ must be read through it.
        self._batched = type(self._dataset).__getitem__ is FileDataset.__getitem__
        self._seeder = Seeder([self._dataset, collate_fn])
        self._around_batch = nullcontext if in_worker else self._seeder.restoring_states
        # For each coming step: its indices in the outermost Subset, and in the dataset under all Subsets.
        self._ready: dict[tuple[Any, ...], tuple[np.ndarray, np.ndarray]] = {}

    def _compute_indices(self, step: Step) -> None:
        plan, epoch, position = step
        steps = plan.steps(position)[: max(2, _BLOCK // plan.batch_size)]
        outer = inner = plan.batches(epoch, steps)
        if self._subsets:
            joined = resolve(self._subsets, np.concatenate(outer))
            inner = np.split(joined, range(plan.batch_size, len(joined), plan.batch_size))
        self._ready = {(plan, epoch, at): (a, b) for at, a, b in zip(steps, outer, inner, strict=True)}

    def read(self, step: Step) -> Any:
        if step not in self._ready:
            self._compute_indices(step)
        outer, indices = self._ready.pop(step)
        if not self._ready and (following := step.following()):
            self._compute_indices(following)  # now, so that it never falls on the first batch of an epoch
        if self._batched and self._dataset.transform is None and self._collate_fn is None:
            return self._dataset._batch(indices)
        # Multiplying by an odd number gives distinct seeds to the first 2**32 samples of a run.
        first = (keys(step.plan.seed, "draws")[0] + step.epoch * step.plan.length) & 0xFFFFFFFF
        seeds = ((outer + first) * 0x9E3779B1 & 0xFFFFFFFF).tolist()
        with self._around_batch():
            return self._run_user_code(indices, seeds)

    def _run_user_code(self, indices: np.ndarray, seeds: list[int]) -> Any:
        dataset, seeder = self._dataset, self._seeder
        if self._batched:
            items = seeder.map(dataset._transform_item, dataset._items, indices, seeds)
        elif getattr(dataset, "__getitems__", None):
            seeder.seed(seeds[0])
            items = dataset.__getitems__(indices.tolist())
        else:
            items = seeder.map(dataset.__getitem__, np.ndarray.tolist, indices, seeds)
        if self._collate_fn is None:
            return dataset._collate(items) if isinstance(dataset, FileDataset) else default_collate(items)
        seeder.seed(seeds[0] ^ 0x5BD1E995)
        return self._collate_fn(items)
