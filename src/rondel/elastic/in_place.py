"""Restores saved values in place, since the script may hold other references to the state's objects."""

from collections import deque
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from rondel.compat.serialization import persistent_buffers
from rondel.runtime.objects import state_by_param


def has_state_dict(value: Any) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def drop_gradients(value: Any) -> None:
    """Before a rollback, or half a step's gradients would add to the next."""
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
        value.zero_grad()


@torch.inference_mode(False)
def load_state_dict(value: Any, saved: Any) -> None:
    if isinstance(value, torch.nn.Module):
        _fit_buffers(value, saved)
    value.load_state_dict(saved)
    if isinstance(value, torch.optim.Optimizer):  # it has cast tensors, and garbled strings
        for param, entries in state_by_param(value, saved):
            if isinstance(entries, Mapping) and (loaded := value.state.get(param)):
                for key in entries.keys() & loaded.keys():
                    item = entries[key]
                    loaded[key] = item.to(loaded[key].device) if isinstance(item, Tensor) else item


def _fit_buffers(model: torch.nn.Module, saved: Mapping[str, Any]) -> None:
    """Buffers may change shape in training, as those of quantisation observers do, or begin as None."""
    for key, (module, name) in persistent_buffers(model).items():
        old, new = getattr(module, name), saved.get(key)
        if isinstance(new, Tensor) and not is_lazy(old) and (old is None or old.shape != new.shape):
            setattr(module, name, torch.empty_like(new) if old is None else old.new_empty(new.shape))


def restore(originals: dict[str, Any], values: dict[str, Any], in_models: Container[int]) -> dict[str, Any]:
    """Return `values`, each copied into its original where that must keep its identity.

    Outermost containers must, and so must trainable tensors at any depth, since an optimizer refers to them.
    Those whose ids are `in_models` are restored by their model. Other tensors may be views, and are replaced.
    """
    filled: set[int] = set()  # an object that occurs twice can take only one value

    def fill(original: Any, value: Any, outermost: bool = False) -> Any:
        if type(original) is not type(value) or original is value:
            return value
        if type(value) in (list, tuple):
            value = type(value)([*map(fill, original, value), *value[len(original) :]])
        elif isinstance(value, dict):
            for key in value.keys() & original.keys():
                value[key] = fill(original[key], value[key])
        in_place = outermost or (_is_trainable(original) and id(original) not in in_models)
        if in_place and id(original) not in filled and _overwrite(value, original):
            filled.add(id(original))
            return original
        return value

    return {name: fill(originals[name], value, outermost=True) for name, value in values.items()}


def _is_trainable(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        return False
    return isinstance(value, torch.nn.Parameter) or (value.requires_grad and value.is_leaf)


def _overwrite(value: Any, original: Any) -> bool:
    """False if `original` cannot take the contents of `value`."""
    if isinstance(original, list | deque):
        original.clear()
        original.extend(value)
    elif isinstance(original, dict | set):
        original.clear()
        original.update(value)
    elif _is_trainable(original) and original.shape == value.shape:
        original.data.copy_(value.data)
    else:
        return False
    return True
