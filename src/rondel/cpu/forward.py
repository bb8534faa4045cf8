"""Runs a model's own forward method with the chosen kernels. Its modules and parameters stay as they are."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rondel.compat.cpu import autograd_is_intercepted, tree_any_only, tree_map_only
from rondel.cpu.kernels import CHANNELS_LAST, KERNELS

NAMES = (*KERNELS, "bfloat16", "compile")
_redispatch = getattr(torch.overrides, "redispatch_function", None)  # older releases lack it


def _training() -> bool:
    """Whether this is an eager training pass: not one that is traced, or that checkpointing will repeat."""
    return (
        torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
        and not autograd_is_intercepted()
        and not torch.jit.is_tracing()
    )


def _channels_last(tensor: Any) -> bool:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.dim() not in CHANNELS_LAST:
        return False
    return not tensor.is_nested and not tensor.is_contiguous() and tensor.stride(1) == 1


class _Kernels(TorchFunctionMode):
    """Replaces torch's functions, whether a layer calls them or the model's own code does."""

    def __init__(self, names: Collection[str], used: set[str]) -> None:
        super().__init__()
        self._used = used
        self._table: dict[Any, list[tuple[str, Any]]] = {}
        for name in names:
            for function, kernel in KERNELS.get(name, {}).items():
                self._table.setdefault(function, []).append((name, kernel))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._table and _training():
            for name, kernel in self._table[func]:
                if (result := kernel(*args, **kwargs)) is not None:
                    self._used.add(name)
                    return result
        elif func is functional.multi_head_attention_forward and _redispatch:
            with self:  # to reach the linear layers inside
                return _redispatch(func, types, args, kwargs)
        elif "channels_last" in self._used:
            if func is Tensor.view or func is Tensor.view_as:
                with contextlib.suppress(RuntimeError):  # a wrong shape raises again below
                    return func(*args, **kwargs)
                return func(args[0].contiguous(), *args[1:], **kwargs)
            if func is functional.dropout and _channels_last(args[0]) and _training():
                # The mask is drawn in memory order, and a seed must drop the same values as untuned.
                result = func(args[0].contiguous(), *args[1:], **kwargs)
                return args[0].copy_(result) if kwargs.get("inplace") else result
        return func(*args, **kwargs)


class Forward:
    """Takes the place of `model.forward`, on that one object. Pickles hold its path and attribute names."""

    def __init__(self, model: nn.Module, names: Collection[str]) -> None:
        self.model, self.names, self.used = model, tuple(names), set[str]()
        self.patched = vars(model).get("forward")  # by another library

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.patched or type(self.model).forward.__get__(self.model)

    def __getattr__(self, name: str) -> Any:
        if name in ("__code__", "__name__"):  # which torch.export reads
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        return torch.compile(self.__wrapped__, options={"fallback_random": True})

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_compiled"}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _training():
            return self.__wrapped__(*args, **kwargs)
        lowered = "bfloat16" in self.names and not torch.is_autocast_enabled("cpu")
        with torch.autocast("cpu", torch.bfloat16) if lowered else contextlib.nullcontext():
            if "compile" in self.names:
                output = self._compiled(*args, **kwargs)
            else:
                with _Kernels(self.names, self.used):
                    output = self.__wrapped__(*args, **kwargs)
        if lowered:
            output = _convert(output, lambda each: each.dtype == torch.bfloat16, Tensor.float)
        if "channels_last" in self.used:
            output = _convert(output, _channels_last, Tensor.contiguous)
        return output


def _convert(output: Any, wanted: Callable[[Tensor], bool], change: Callable[[Tensor], Tensor]) -> Any:
    if not tree_any_only(Tensor, wanted, output):
        return output
    return tree_map_only(Tensor, lambda each: change(each) if wanted(each) else each, output)


def install(model: nn.Module, names: Collection[str]) -> None:
    """Replaces an earlier choice."""
    if isinstance(old := vars(model).get("forward"), Forward):
        del vars(model)["forward"]
        if old.patched:
            vars(model)["forward"] = old.patched
    if ours := [name for name in NAMES if name in names]:
        vars(model)["forward"] = Forward(model, ours)
