"""Puts saved values back into the script's own objects, which it may hold by other names than the state's."""

from collections import deque
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor


def refill(originals: dict[str, Any], values: dict[str, Any], in_models: Container[int]) -> dict[str, Any]:
    """Return `values`, with each in its original if that is a container or a tensor that is trained.

    Any other tensor may share memory with a model or a dataset, and is replaced. So is what a container
    holds, apart from trained tensors: an optimizer would go on training ones that the script no longer uses.
    Those whose ids are `in_models` get their values from their model.
    """
    filled: set[int] = set()  # an object that stands in two places can take only one value

    def fill(original: Any, value: Any, outermost: bool = False) -> Any:
        if type(original) is not type(value) or original is value:
            return value
        if type(value) in (list, tuple):
            value = type(value)([*map(fill, original, value), *value[len(original) :]])
        elif isinstance(value, dict):
            for key in value.keys() & original.keys():
                value[key] = fill(original[key], value[key])
        stays = outermost or (_is_trained(original) and id(original) not in in_models)
        if stays and id(original) not in filled and _pour(value, original):
            filled.add(id(original))
            return original
        return value

    return {name: fill(originals[name], value, outermost=True) for name, value in values.items()}


def _is_trained(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        return False
    return isinstance(value, torch.nn.Parameter) or (value.requires_grad and value.is_leaf)


def _pour(value: Any, original: Any) -> bool:
    """False if `original` cannot take the contents of `value`."""
    if isinstance(original, list | deque):
        original.clear()
        original.extend(value)
    elif isinstance(original, dict | set):
        original.clear()
        original.update(value)
    elif _is_trained(original) and original.shape == value.shape:
        original.data.copy_(value.data)
    else:
        return False
    return True
