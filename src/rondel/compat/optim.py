"""Internals of torch.optim and GradScaler. Seen in torch 2.8 to 2.14."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer


def skip_step_hooks(step: Any) -> None:
    """Keep torch from running the step hooks around `step`, which calls a step that already runs them."""
    step.hooked = True


@functools.cache
def before_unscale(hook: Callable[[Optimizer], None]) -> None:
    """Patch GradScaler to call `hook(optimizer)` before it looks for overflows in that optimizer's gradients.

    If the gradients are still local then, one rank alone skips `step()` and lowers its scale. Nothing but a
    patch can prevent that: `unscale_()` calls no method of the optimizer, and `update()` uses what it found.
    """
    scaler: Any = torch.amp.GradScaler
    unscale = scaler._unscale_grads_

    @functools.wraps(unscale)
    def hooked(self: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        hook(optimizer)
        return unscale(self, optimizer, *args, **kwargs)

    scaler._unscale_grads_ = hooked
