"""Tells `--profile` and `--check-numerics` of each step of any optimizer."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from rondel.compat import dynamo


def after_each(function: Callable[[Optimizer], None]) -> RemovableHandle:
    """It is never compiled, and does not hear of the trial steps of `rondel.cpu.optimize`."""

    def hook(optimizer: Optimizer, *_: Any) -> None:
        if "_rondel_trial" not in vars(optimizer):
            function(optimizer)

    dynamo.disable(hook)  # type: ignore[arg-type]
    return register_optimizer_step_post_hook(hook)
