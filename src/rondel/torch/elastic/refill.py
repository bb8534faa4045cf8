"""Puts saved values back into the script's own objects, which it may hold by other names than the state's."""

import argparse
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter


def refill(originals: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """Return `values`, with each in its original if that can take it.

    What is inside a container may be shared with anything, and so is replaced. Only tensors that require a
    gradient stay, or an optimizer would go on training ones that the script no longer uses.
    """
    filled: set[int] = set()  # an object that stands in two places can take only one value

    def fill(original: Any, value: Any, outermost: bool) -> Any:
        if type(original) is not type(value) or original is value:
            return value
        if type(value) in (list, tuple):
            value = type(value)([*map(inner, original, value), *value[len(original) :]])
        elif isinstance(value, dict):
            for key in value.keys() & original.keys():
                value[key] = inner(original[key], value[key])
        elif isinstance(value, argparse.Namespace):
            inner(vars(original), vars(value))
        if (outermost or _is_trained(original)) and id(original) not in filled and _pour(value, original):
            filled.add(id(original))
            return original
        return value

    def inner(original: Any, value: Any) -> Any:
        return fill(original, value, False)

    return {name: fill(originals[name], value, True) for name, value in values.items()}


def _is_trained(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.is_leaf


def _pour(value: Any, original: Any) -> bool:
    """False if `original` cannot take the contents of `value`."""
    if isinstance(original, list | deque):
        original.clear()
        original.extend(value)
    elif isinstance(original, dict | set):
        original.clear()
        original.update(value)
    elif type(original) is argparse.Namespace:
        _pour(vars(value), vars(original))
    elif _may_write(original) and (original.shape, original.dtype) == (value.shape, value.dtype):
        with torch.no_grad():
            original[...] = value
    else:
        return False
    return True


def _may_write(array: Any) -> bool:
    """Not to a view, which may be of the dataset or of a batch, nor to a result that autograd still needs."""
    if type(array) is np.ndarray:
        return array.flags.owndata and array.flags.writeable
    if type(array) not in (Tensor, Parameter) or array.layout is not torch.strided or array.is_inference():
        return False
    return _is_trained(array) or (array.is_leaf and array.untyped_storage().nbytes() == array.nbytes)
