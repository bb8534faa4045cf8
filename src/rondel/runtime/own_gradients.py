"""Sums each gradient as autograd produces it, to know afterwards whether this rank's own was finite."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from rondel.compat.serialization import sparse_parts


def values(tensor: Any) -> Tensor:
    """The real numbers that this rank holds of a tensor, which may be sparse, complex or sharded."""
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.is_sparse:
        tensor = sparse_parts(tensor)[1]
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def total(grad: Tensor) -> Any:
    """One number, which is not finite if any of the gradient's is not. On a GPU it stays a tensor."""
    if type(grad) is Tensor and grad.is_cpu and grad.dtype is torch.float32 and not grad.is_sparse:
        return grad.sum().item()
    grad = values(grad.detach())
    return grad.sum(dtype=torch.promote_types(grad.dtype, torch.float32))


class OwnGradients:
    """Finds parameters and their names in the modules that run, until the first step."""

    def __init__(self) -> None:
        self.names: Any = WeakIdKeyDictionary()  # of parameters and modules
        self._handles: Any = WeakIdKeyDictionary()  # by parameter
        self._sums: dict[int, tuple[str, Any]] = {}  # in the order of the backward pass
        self._stale = False
        self._looking: RemovableHandle | None = register_module_forward_pre_hook(self._on_forward)

    def _on_forward(self, module: nn.Module, _: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if new := module not in self.names:
            for name, each in module.named_modules():
                self.names.setdefault(each, name)
        # A known module may have other parameters by now, as under FSDP.
        for name, param in module.named_parameters(self.names[module], recurse=new):
            if isinstance(param, nn.Parameter) and not nn.parameter.is_lazy(param):
                self.names.setdefault(param, name)
                self.watch(param)

    def watch(self, param: Tensor) -> None:
        if param.requires_grad and param not in self._handles:
            hook = functools.partial(self._on_gradient, id(param), self.name(param))
            self._handles[param] = param.register_hook(unserializable_hook(hook))

    def name(self, param: Tensor) -> str:
        return self.names.get(param) or f"a parameter of shape {list(param.shape)}"

    def _on_gradient(self, key: int, name: str, grad: Tensor | None) -> None:
        if self._stale:
            self._sums, self._stale = {}, False
        if grad is not None:
            self._sums[key] = name, total(grad) + self._sums[key][1] if key in self._sums else total(grad)

    def first_flaw(self) -> str | None:
        """The first parameter whose gradient was not finite. On a GPU, this waits."""
        return next((name for name, each in self._sums.values() if not math.isfinite(each)), None)

    def forget(self) -> None:
        """The sums stay until the next pass, since another optimizer may yet step."""
        self._stale = True

    def end_step(self) -> None:
        self.forget()
        if self._looking:
            self._looking.remove()
            self._looking = None

    def close(self) -> None:
        self.end_step()
        for handle in self._handles.values():
            handle.remove()
