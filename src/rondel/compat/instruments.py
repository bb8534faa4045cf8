"""Wraps functions of torch that have no hook, only for `--profile` and `--check-numerics`.

Seen in torch 2.8 to 2.14.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter


@functools.cache
def time_loading_and_saving(charged: Callable[[str], Callable[[Any], Any]]) -> None:
    """`charged(phase)` is a decorator. The wrappers stay for the life of the process."""
    for owner, name in (DataLoader, "__iter__"), (_BaseDataLoaderIter, "__next__"):
        setattr(owner, name, charged("data")(getattr(owner, name)))
    for package in filter(None, [torch, sys.modules.get("torch.distributed.checkpoint")]):
        home: Any = sys.modules[package.save.__module__]  # where pickle looks for it
        home.save = vars(package)["save"] = charged("checkpoints")(package.save)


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
