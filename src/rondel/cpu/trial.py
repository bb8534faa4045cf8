"""Runs candidates on copies, so that the user's model and optimizer never take part in a trial."""

import contextlib
import copy
import inspect
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from rondel.compat.cpu import tree_leaves, tree_map_only
from rondel.cpu import forward, fusing
from rondel.cpu.kernels import KERNELS

# Rounding flips a few ReLUs and maxima, which moves gradients far more than outputs.
_TOLERANCES, _BFLOAT16_TOLERANCES = (1e-3, 2e-2), (0.1, 0.5)


@contextlib.contextmanager
def same_random_state() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


@contextlib.contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Restores gradients and buffers: a copy can still reach the original's layers through a closure."""
    grads = [(param, param.grad) for param in model.parameters()]
    buffers = [(each, each.clone()) for each in model.buffers() if each.layout == torch.strided]
    try:
        for param, _ in grads:
            param.grad = None
        with same_random_state():
            yield
    finally:
        for param, grad in grads:
            param.grad = grad
        for buffer, values in buffers:
            if not torch.equal(buffer, values):
                buffer.data.copy_(values)


def _arguments(model: nn.Module, example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple or a dict is unpacked, if that fits the signature of `forward`."""
    args, kwargs = (tuple(example), {}) if isinstance(example, tuple | list) else ((example,), {})
    if isinstance(example, Mapping):
        args, kwargs = (), dict(example)
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return (example,), {}
    return args, kwargs


def _copy(model: nn.Module) -> nn.Module:
    memo: dict[int, Any] = {}
    for module in model.modules():
        for value in tree_leaves(list(vars(module).values())):
            if isinstance(value, Tensor) and not value.is_leaf:  # as weight_norm and pruning leave them
                memo[id(value)] = value.detach().clone()
            elif isinstance(value, torch.distributed.ProcessGroup):
                memo[id(value)] = value
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:
        raise TypeError(
            f"trials run on a copy of the model, but copy.deepcopy fails on it: {error}. "
            "Pass choice=[...] to name the candidates without a trial."
        ) from error


def _tensors(output: Any) -> list[Tensor]:
    """The tensors that need a gradient, also in the attributes of a dataclass or a distribution."""
    leaves = [vars(each) if not isinstance(each, Tensor) and hasattr(each, "__dict__") else each
              for each in tree_leaves(output)]  # fmt: skip
    return [each for each in tree_leaves(leaves) if isinstance(each, Tensor) and each.requires_grad]


class _Stopwatch(TorchFunctionMode):
    """Adds up each torch function's CPU time, which other processes do not add to."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: dict[Any, float] = defaultdict(float)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():  # a compiled submodule, which cannot read a clock
            return func(*args, **(kwargs or {}))
        start = time.thread_time()
        result = func(*args, **(kwargs or {}))
        attends = func is functional.multi_head_attention_forward  # with linear layers inside
        self.seconds[functional.linear if attends else func] += time.thread_time() - start
        return result


class Trial:
    """A copy of the model under a choice, whose last name is the candidate under test.

    The constructor runs a first pass and restores the random state. It skips backward unless that `applies`.
    """

    def __init__(self, model: nn.Module, example: Any, names: Sequence[str]) -> None:
        self.model, self.names, self._arguments = _copy(model), names, _arguments(model, example)
        self._output_grads: dict[torch.Size, Tensor] = {}
        forward.install(self.model, names)
        with same_random_state():
            outputs = self.run_forward()
            kernel = names and names[-1] in KERNELS
            self.applies = not kernel or names[-1] in vars(self.model)["forward"].used
            if self.applies:
                self._backward(outputs)
        self._outputs = [each.detach().clone() for each in outputs]
        self._grads = [param.grad for param in self.model.parameters() if param.grad is not None]

    def run(self) -> None:
        self._backward(self.run_forward())

    def shares(self) -> dict[str, float]:
        """Runs a pass, and gives the part of its forward half that each kernel could take over."""
        with _Stopwatch() as watch:
            outputs = self.run_forward()
        self._backward(outputs)
        whole = sum(watch.seconds.values()) or 1
        return {name: sum(watch.seconds[each] for each in KERNELS[name]) / whole for name in KERNELS}

    def run_forward(self) -> list[Tensor]:
        args, kwargs = tree_map_only(
            Tensor, lambda each: each.detach().requires_grad_(each.requires_grad).clone(), self._arguments
        )
        if not (outputs := _tensors(self.model(*args, **kwargs))):
            raise ValueError(
                "the model returned no tensor that needs a gradient, so there is nothing to train."
            )
        return outputs

    def _backward(self, outputs: list[Tensor]) -> None:
        """Fixed random numbers stand for the gradient of the loss."""
        self.model.zero_grad()
        for shape in {each.shape for each in outputs} - set(self._output_grads):
            generator = torch.Generator().manual_seed(0)
            self._output_grads[shape] = torch.randn(shape, generator=generator, device="cpu")
        start = time.perf_counter()
        torch.autograd.backward(outputs, [self._output_grads[each.shape].to(each.dtype) for each in outputs])
        self.backward_seconds = time.perf_counter() - start

    def agrees_with(self, plain: "Trial") -> bool:
        outputs, grads = _BFLOAT16_TOLERANCES if "bfloat16" in self.names else _TOLERANCES
        return _close(self._outputs, plain._outputs, outputs) and _close(self._grads, plain._grads, grads)


def _close(got: list[Tensor], want: list[Tensor], tolerance: float) -> bool:
    if [each.shape for each in got] != [each.shape for each in want]:
        return False
    error = size = 0.0
    for ours, theirs in zip(got, want, strict=True):
        ours, theirs = ours.to_dense(), theirs.to_dense()
        error += (ours - theirs).masked_fill_(ours == theirs, 0).norm().item() ** 2  # inf - inf would be NaN
        size += theirs.nan_to_num(0, 0, 0).norm().item() ** 2
    return error <= tolerance**2 * size


def updates(optimizer: Optimizer, model: nn.Module, trial: Trial) -> list[Callable[[], Any]]:
    """A plain and a fused step, by such an optimizer on the trial's copy. Empty if it cannot fuse."""
    twins = {id(own): twin for own, twin in zip(model.parameters(), trial.model.parameters(), strict=True)}
    groups = [
        {**group, "lr": 0.0, "params": [twins[id(own)] for own in group["params"] if id(own) in twins]}
        for group in optimizer.param_groups
        if fusing.left_to_default(group)
    ]
    kind: Any = fusing.stock_class(optimizer)
    if not kind or not any(param.grad is not None for group in groups for param in group["params"]):
        return []
    plain, fused = kind(groups), object.__new__(kind)
    fused.__setstate__(plain.__getstate__())  # they share one set of moments
    fusing.install(fused, True)
    for each in plain, fused:
        vars(each)["_rondel_trial"] = True  # see runtime/steps.py
    plain.step()
    return [plain.step, fused.step]
