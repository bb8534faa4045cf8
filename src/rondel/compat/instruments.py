"""Wraps functions of torch that have no hook, only for `--profile` and `--check-numerics`.

Seen in torch 2.8 to 2.14.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data._utils import fetch, worker
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter


@functools.cache
def time_loading(charged: Callable[[Any], Any], in_worker: Callable[..., Any]) -> None:
    """`charged` is a decorator. Workers call `in_worker(number, function, *args)`. The wrappers stay."""
    for owner, name in (DataLoader, "__iter__"), (_BaseDataLoaderIter, "__next__"):
        setattr(owner, name, charged(getattr(owner, name)))

    def wrap(fetcher: Any) -> None:
        def timed(self: Any, indices: Any) -> Any:
            if isinstance(info := worker.get_worker_info(), worker.WorkerInfo):
                return in_worker(info.id, plain, self, indices)
            return plain(self, indices)

        plain, fetcher.fetch = fetcher.fetch, timed

    wrap(fetch._MapDatasetFetcher)
    wrap(fetch._IterableDatasetFetcher)


@functools.cache
def time_saving(charged: Callable[[Any], Any]) -> None:
    """Importing torch.distributed.checkpoint takes a second, so it is timed only if the script has."""
    for package in filter(None, [torch, sys.modules.get("torch.distributed.checkpoint")]):
        home: Any = sys.modules[package.save.__module__]  # where pickle looks for it
        home.save = vars(package)["save"] = charged(package.save)


def after_scaler_update(hook: Callable[[Any], None]) -> Callable[[], None]:
    """Call `hook(scaler)` after `GradScaler.update`, the only sign of a skipped step. Returns an undo."""
    scaler: Any = torch.amp.GradScaler
    plain = scaler.update

    @functools.wraps(plain)
    def update(self: Any, *args: Any, **kwargs: Any) -> None:
        plain(self, *args, **kwargs)
        hook(self)

    scaler.update = update
    return lambda: setattr(scaler, "update", plain)
