"""Internals of torch.optim and GradScaler. Seen in torch 2.8 to 2.14."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

_Class = TypeVar("_Class", bound=type)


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


def steps_despite_overflow(optimizer_class: _Class) -> _Class:
    """Have GradScaler always call `step`, which must then ask `overflowed`."""
    optimizer_class._step_supports_amp_scaling = True  # type: ignore[attr-defined]
    return optimizer_class


@torch.no_grad()
def overflowed(optimizer: Optimizer) -> bool:
    """Whether GradScaler has found an overflow. If it has not, the gradients are unscaled on return."""
    found, scale = vars(optimizer).get("found_inf"), vars(optimizer).get("grad_scale")
    if found is not None and found.item():
        return True
    if scale is not None:
        inverse = 1 / scale.item()
        for group in optimizer.param_groups:
            for grad in [param.grad for param in group["params"] if param.grad is not None]:
                grad.mul_(inverse)
    return False
