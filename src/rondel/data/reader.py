"""Reads one batch of a map-style dataset, in a worker or in the rank itself."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import default_collate, default_convert

from rondel.compat.dataloader import worker_info
from rondel.data.dataset import FileDataset
from rondel.data.options import Options
from rondel.data.order import Step, keys
from rondel.data.seeding import Seeder
from rondel.data.subsets import resolve, unwrap

# Indices are worked out for about this many samples at a time, which spreads the cost of NumPy's calls.
_BLOCK = 16384


class Draw(NamedTuple):
    """A batch that a sampler has chosen. The numbers from `first` on decide its samples' seeds."""

    epoch: int
    first: int
    keys: list[Any]


def collate(items: list[Any], options: Options, default: Callable[[Any], Any] = default_collate) -> Any:
    with worker_info(None):  # or default_collate would put the batch in /dev/shm
        if options.batched:
            return (options.collate_fn or default)(items)
        return (options.collate_fn or default_convert)(items[0])


class Reader:
    def __init__(self, dataset: Any, options: Options) -> None:
        self._outer, self._options = dataset, options
        self.dataset, self._subsets = unwrap(dataset)
        # A subclass with its own __getitem__ must be read through it.
        self._ours = type(self.dataset).__getitem__ is FileDataset.__getitem__
        self._seeder = Seeder([self.dataset, options.collate_fn])
        self._around_batch = nullcontext if options.num_workers else self._seeder.restoring_states
        # For each coming step: its indices in the outermost Subset, and in the dataset under all Subsets.
        self._ready: dict[tuple[Any, ...], tuple[np.ndarray, np.ndarray]] = {}

    @cached_property
    def stored_order(self) -> np.ndarray | None:
        """A Subset's indices in the order in which its samples are stored, along which blocks run."""
        if not self._subsets:
            return None
        outer = np.arange(len(self._outer))
        pieces = [resolve(self._subsets, outer[at : at + _BLOCK]) for at in range(0, len(outer) + 1, _BLOCK)]
        return np.concatenate(pieces).argsort(kind="stable").astype(np.min_scalar_type(len(outer)))

    def stored_at(self, places: np.ndarray) -> np.ndarray:
        """Turn places in `stored_order` into indices of the dataset under all Subsets."""
        order = self.stored_order
        return places if order is None else resolve(self._subsets, order[places].astype(np.int64))

    def _compute_indices(self, step: Step) -> None:
        plan, epoch, position = step
        steps = plan.steps(position)[: max(2, _BLOCK // plan.batch_size)]
        outer = inner = plan.batches(epoch, steps)
        if plan.blocks and (order := self.stored_order) is not None:
            outer = [order[batch].astype(np.int64) for batch in outer]
        if self._subsets:
            joined = resolve(self._subsets, np.concatenate(outer))
            inner = np.split(joined, range(plan.batch_size, len(joined), plan.batch_size))
        self._ready = {(plan, epoch, at): (a, b) for at, a, b in zip(steps, outer, inner, strict=True)}

    def read(self, task: Step | Draw) -> Any:
        if isinstance(task, Draw):
            return self._read_draw(task)
        if task not in self._ready:
            self._compute_indices(task)
        outer, indices = self._ready.pop(task)
        if not self._ready and (following := task.following()):
            self._compute_indices(following)  # now, so that it never falls on the first batch of an epoch
        return self._read(indices, keys(task.plan.seed, "draws")[0] + task.epoch * task.plan.length, outer)

    def _read_draw(self, draw: Draw) -> Any:
        indices: Any = draw.keys  # a dataset of the user's may take any key
        if (self._ours or self._subsets) and all(type(key) is int for key in indices):
            indices, length = np.array(indices, np.int64), len(self._outer)
            if len(outside := indices[(indices < -length) | (indices >= length)]):
                raise IndexError(
                    f"The sampler gave the index {outside[0]}, outside a dataset of {length} items."
                )
            indices = resolve(self._subsets, indices % length)
        return self._read(indices, draw.first, np.arange(len(indices)))

    def _read(self, indices: np.ndarray | list[Any], first: int, numbers: np.ndarray) -> Any:
        options, resolved = self._options, isinstance(indices, np.ndarray)
        dataset, ours = self.dataset if resolved else self._outer, self._ours and resolved
        if ours and dataset.transform is None and options.collate_fn is None and options.batched:
            return dataset._batch(indices)
        # Multiplying by an odd number gives distinct seeds to the first 2**32 samples of a run.
        seeds = ((numbers + (first & 0xFFFFFFFF)) * 0x9E3779B1 & 0xFFFFFFFF).tolist()
        plain = indices.tolist() if isinstance(indices, np.ndarray) else indices
        seeder = self._seeder
        with self._around_batch():
            if ours:
                items = seeder.map(dataset._transform_item, dataset._items, indices, seeds)
            elif options.batched and getattr(dataset, "__getitems__", None):
                seeder.seed(seeds[0])
                items = dataset.__getitems__(plain)
            else:
                items = seeder.map(dataset.__getitem__, list, plain, seeds)
            if options.collate_fn:
                seeder.seed(seeds[0] ^ 0x5BD1E995)
            return collate(
                items, options, dataset._collate if isinstance(dataset, FileDataset) else default_collate
            )
