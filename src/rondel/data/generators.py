"""Finds the random generators that a dataset or its transform holds or names, without running their code."""

import gc
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_MAX_ITEMS = 1000  # a container this long holds samples, and is not searched
_MAX_OBJECTS = 10_000
# The code of these packages has no generators but the global ones.
_LIBRARIES = sys.stdlib_module_names | {"numpy", "rondel", "torch", "torchvision"}
# Types are compared by id: `isinstance` would read a user's `__class__`, and `==` would call a metaclass.
_GENERATORS = set(map(id, (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)))
_CONTAINERS = set(map(id, (list, tuple, dict)))
_FIELDS = set(map(id, (GetSetDescriptorType, MemberDescriptorType)))
_LEAVES = str, int, float, ModuleType
_class_dict, _mro = (vars(type)[name].__get__ for name in ("__dict__", "__mro__"))


def find_generators(roots: list[Any]) -> Iterator[Any]:
    """Search breadth first, and slots last. This order decides the seeds, so it must not change."""
    queue, last, seen = deque([roots]), deque[Any](), {id(roots): roots}
    while queue or last:
        owner = (queue or last).popleft()
        is_container = id(type(owner)) in _CONTAINERS
        for value in _items(owner) if is_container else _members(owner):
            kind = type(value)
            if id(kind) in _GENERATORS and (kind is not torch.Generator or value.device.type == "cpu"):
                yield value
            if not issubclass(kind, _LEAVES) and id(value) not in seen and len(seen) < _MAX_OBJECTS:
                seen[id(value)] = value
                queue.append(value)
        if not is_container and (issubclass(type(owner), dict) or _is_users(type(owner))):
            last.append(gc.get_referents(owner))  # its slots, or the items of a named tuple or OrderedDict


def _items(container: Any) -> Iterable[Any]:
    if id(type(container)) not in _CONTAINERS or len(container) >= _MAX_ITEMS:
        return ()
    return container.values() if type(container) is dict else container


def _members(owner: Any) -> Iterator[Any]:
    """An object's attributes and its class, a class's methods, and a function's variables."""
    kind = type(owner)
    attributes = _field(owner.__func__ if kind is MethodType else owner, "__dict__")
    yield from _items(attributes)
    if kind is partial:
        yield from (owner.func, owner.args, owner.keywords)
    elif kind is MethodType or kind is staticmethod or kind is classmethod:
        yield from (owner.__func__, _field(owner, "__self__")) if _is_users(owner.__func__) else ()
    elif kind is FunctionType:
        yield from _variables(owner) if _is_users(owner) else ()
    elif issubclass(kind, type):
        yield from (*attributes.values(), *_field(owner, "__bases__")) if _is_users(owner) else ()
    else:
        yield kind


def _variables(function: FunctionType) -> Iterator[Any]:
    """A function's defaults, the variables of its closure, and the module variables that it names.

    docs/data-loader.md promises that a generator in one of these is seeded, and results depend on that.
    Unseeded, every worker would draw the same numbers from its copy of a module's `rng`.
    """
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            yield cell.cell_contents
    codes = [function.__code__]
    for code in codes:
        codes += (inner for inner in code.co_consts if type(inner) is CodeType)
    names = dict.fromkeys(name for code in codes for name in code.co_names)
    for value in map(function.__globals__.get, names):
        yield value
        if type(value) is ModuleType and _is_users(value):  # as in `augment.jitter(x)`
            yield from map(vars(value).get, names)


def _is_users(code: Any) -> bool:
    module = vars(code).get("__name__") if type(code) is ModuleType else _field(code, "__module__")
    return type(module) is not str or module.partition(".")[0] not in _LIBRARIES


def _field(owner: Any, name: str) -> Any:
    """`getattr` through built-in descriptors alone: no property, `__getattr__` or metaclass runs."""
    for base in _mro(type(owner)):
        if id(type(field := _class_dict(base).get(name))) in _FIELDS:
            with suppress(AttributeError, TypeError):  # not set, or copied from another class
                return field.__get__(owner)
    return None
