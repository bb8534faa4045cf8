"""Looks at each gradient as autograd produces it, to know afterwards whether this rank's own was finite."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from rondel.runtime.finite import is_sharded, witness


class OwnGradients:
    """Finds parameters and their names in the modules that run, until the first step.

    It keeps no sharded one: autograd does not reach those, and a weak reference makes `model.to()` fail.
    """

    def __init__(self) -> None:
        self.names: Any = WeakIdKeyDictionary()  # of parameters and modules
        self._handles: Any = WeakIdKeyDictionary()  # by parameter
        self._seen: dict[int, Any] = {}  # witnesses by parameter, in the order of the backward pass
        self._stale = False
        # Names come from the outermost module, and FSDP's whole parameters exist only while theirs runs.
        registers = register_module_forward_pre_hook, register_module_forward_hook
        self._looking = [register(self._on_forward) for register in registers]

    def _on_forward(self, module: nn.Module, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if new := module not in self.names:
            for name, each in module.named_modules():
                self.names.setdefault(each, name)
        for name, param in module.named_parameters(self.names[module], recurse=new):
            if isinstance(param, nn.Parameter) and not nn.parameter.is_lazy(param) and not is_sharded(param):
                self.names.setdefault(param, name)
                self.watch(param)

    def watch(self, param: Tensor) -> None:
        if param.requires_grad and not is_sharded(param) and param not in self._handles:
            hook = functools.partial(self._on_gradient, id(param))
            self._handles[param] = param.register_hook(unserializable_hook(hook))

    def name(self, param: Tensor) -> str:
        """Names repeat if there are several models, or if the script calls a model's `forward` itself."""
        if is_sharded(param):  # only its module is known
            modules = [each for each in self.names if isinstance(each, nn.Module)]
            for module in modules:
                for name, each in module.named_parameters(self.names[module]):
                    if each is param:
                        return name
        name = self.names.get(param, "a parameter")
        return name if [*self.names.values()].count(name) == 1 else f"{name} of shape {list(param.shape)}"

    def _on_gradient(self, key: int, grad: Tensor | None) -> None:
        if self._stale:
            self._seen, self._stale = {}, False
        if grad is not None:
            self._seen[key] = witness(grad) + self._seen[key] if key in self._seen else witness(grad)

    def first_flaw(self) -> str | None:
        """The first parameter whose gradient was not finite. On a GPU, this waits."""
        params = {id(param): param for param in self._handles}
        flawed = (key for key, each in self._seen.items() if key in params and not math.isfinite(each))
        return next((self.name(params[key]) for key in flawed), None)

    def has_seen(self, param: Tensor) -> bool:
        return id(param) in self._seen

    def forget(self) -> None:
        """What was seen stays until the next pass, since another optimizer may yet step."""
        self._stale = True

    def end_step(self) -> None:
        self.forget()
        while self._looking:
            self._looking.pop().remove()

    def close(self) -> None:
        self.end_step()
        for handle in self._handles.values():
            handle.remove()
