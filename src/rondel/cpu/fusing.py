"""Switches a stock optimizer to its fused kernel, for the length of each step.

The option never shows in `state_dict()`, so a checkpoint neither carries nor undoes it. It is decided at each
step, because the fused kernels walk raw memory: tensors whose layouts differ would get wrong values.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from rondel.text.messages import say_once


def stock_class(optimizer: Optimizer | None) -> type[Optimizer] | None:
    """The class with a fused kernel that this optimizer is, beneath any DistributedOptimizer."""
    stepper = getattr(optimizer, "_stepper", None)  # rondel.torch.optimizer keeps the wrapped one there
    kind = type(getattr(stepper, "plain", optimizer))
    return kind if kind in (SGD, Adagrad, Adam, AdamW) else None


def left_to_default(group: dict[str, Any]) -> bool:
    """False if the user has chosen an implementation for this parameter group."""
    chosen = group.get("fused") is not None or group.get("foreach") is not None
    return not (chosen or group.get("differentiable") or group.get("capturable"))


def _fusable(group: dict[str, Any], states: dict[Tensor, dict[str, Any]]) -> bool:
    started = set()
    for param in group["params"]:
        if (grad := param.grad) is None:
            continue
        if not param.is_cpu or param.dtype not in (torch.float32, torch.float64) or grad.is_sparse:
            return False
        state, strides = states.get(param, {}), param.stride()
        if not (param.is_contiguous() or param.is_contiguous(memory_format=torch.channels_last)):
            return False
        for each in (grad, *state.values()):
            odd = isinstance(each, Tensor) and each.dim() and each.stride() != strides
            if odd and not (each.is_contiguous() and param.is_contiguous()):
                return False
        started.add(state.get("momentum_buffer") is None)
    return len(started) < 2  # fused SGD needs momentum for all parameters or for none


class _FusedSteps:
    def __init__(self, optimizer: Optimizer) -> None:
        self._groups: list[dict[str, Any]] = []
        self.handles = (
            optimizer.register_step_pre_hook(self),
            optimizer.register_step_post_hook(self._off),
            optimizer.register_state_dict_pre_hook(self._off),  # in case a step has raised
        )

    def __call__(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if closure is None:
            return self._on(optimizer)

        def closure_then_fuse() -> Any:
            loss = closure()
            self._on(optimizer)
            return loss

        return args[:1], {"closure": closure_then_fuse}

    def _on(self, optimizer: Optimizer) -> None:
        self._off()
        for group in filter(left_to_default, optimizer.param_groups):
            if _fusable(group, optimizer.state):
                group["fused"] = True
                self._groups.append(group)
            else:
                say_once("some optimizer steps are not fused, because of their tensors' types or layouts.")

    def _off(self, *_: Any) -> None:
        while self._groups:
            group = self._groups.pop()
            group["fused"] = None
            # The fused kernels forget this, and autograd would miss a backward pass through stale weights.
            torch.autograd.graph.increment_version(
                [each for each in group["params"] if each.grad is not None]
            )


def install(optimizer: Optimizer, fused: bool) -> None:
    """Replaces an earlier choice."""
    for handle in vars(optimizer).pop("_rondel_fusing", ()):  # a copy or a pickle leaves this out
        handle.remove()
    if fused:
        vars(optimizer)["_rondel_fusing"] = _FusedSteps(optimizer).handles
