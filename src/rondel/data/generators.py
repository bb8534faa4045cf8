"""Finds the random generators that a dataset or its transform may draw from, without running their code."""

import gc
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_MAX_ITEMS = 1000  # a container this long holds samples, and is not searched
_MAX_OBJECTS = 10_000
# The code of these packages has no generators but the global ones.
_LIBRARIES = sys.stdlib_module_names | {"numpy", "rondel", "torch", "torchvision"}
# Types are compared by id, since == and hash() would call a user's metaclass.
_GENERATOR_TYPES = set(map(id, (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)))
# The objects behind functions such as random.randint and np.random.rand.
_GLOBAL = {id(getattr(module.random, "__self__", None)) for module in (random, np.random)}
_class_dict, _mro, _bases = (vars(type)[name].__get__ for name in ("__dict__", "__mro__", "__bases__"))


def find_generators(roots: list[Any]) -> tuple[list[Any], list[Any]]:
    """Return the generators in attributes and module variables, breadth first, and those a closure may hold.

    A generator's place in the first list decides its seeds, so that order must not change. Closures are not
    read: if the code has any, the second list is every other generator that the garbage collector knows.
    """
    objects, seen, has_closure = [roots], set[int](), False
    found: list[Any] = []
    fields: dict[int, list[Any]] = {}  # of each type met so far
    for owner in objects:
        for value in _children(owner, fields):
            if issubclass(type(value), str | int | float | ModuleType) or id(value) in seen:
                continue
            seen.add(id(value))
            if _is_generator(value):
                found.append(value)
            elif len(objects) < _MAX_OBJECTS:
                objects.append(value)
            if type(value) is FunctionType and _is_users(value.__module__):
                has_closure |= bool(set(value.__code__.co_freevars) - {"__class__"})
    seen |= _GLOBAL
    alive = [each for each in gc.get_objects() if id(type(each)) in _GENERATOR_TYPES] if has_closure else []
    return found, [each for each in alive if id(each) not in seen and _is_generator(each)]


def _is_generator(value: Any) -> bool:
    kind = type(value)
    return id(kind) in _GENERATOR_TYPES and (kind is not torch.Generator or value.device.type == "cpu")


def _is_users(module: Any) -> bool:
    return type(module) is not str or module.partition(".")[0] not in _LIBRARIES


def _children(owner: Any, fields: dict[int, list[Any]]) -> Iterable[Any]:
    kind = type(owner)
    if issubclass(kind, type):
        members = _class_dict(owner)
        users = _is_users(members.get("__module__", "builtins"))
        return (*members.values(), *_bases(owner)) if users else ()
    if kind is FunctionType:
        return chain(_items(vars(owner)), _variables(owner) if _is_users(owner.__module__) else ())
    if kind is MethodType and id(owner.__self__) in _GLOBAL:
        return ()
    if id(kind) not in fields:
        fields[id(kind)] = list(_fields(kind))
    attributes: list[Any] = []
    for field in fields[id(kind)]:
        with suppress(AttributeError, TypeError):  # an empty slot, or one of another class
            value = field.__get__(owner)
            attributes += _items(value) if field.__name__ == "__dict__" else [value]
    return (*attributes, *_items(owner), kind)


def _items(owner: Any) -> Iterable[Any]:
    for base, items in (list, list.__iter__), (tuple, tuple.__iter__), (dict, dict.values):
        if issubclass(type(owner), base) and base.__len__(owner) < _MAX_ITEMS:
            return items(owner)
    return ()


def _fields(kind: type) -> Iterator[Any]:
    """The built-in descriptors of `__dict__` and of the slots. Unlike getattr, they run no user code."""
    for base in _mro(kind):
        for name, field in _class_dict(base).items():
            is_dict = type(field) is GetSetDescriptorType and name == "__dict__"
            if is_dict or type(field) is MemberDescriptorType:
                yield field


def _variables(function: FunctionType) -> Iterator[Any]:
    """A function's default arguments, and the module variables that it names."""
    yield from (function.__defaults__, function.__kwdefaults__)
    codes = [function.__code__]
    for code in codes:
        codes += (inner for inner in code.co_consts if type(inner) is CodeType)
    names = dict.fromkeys(name for code in codes for name in code.co_names)
    for value in map(function.__globals__.get, names):
        yield value
        if type(value) is ModuleType and _is_users(vars(value).get("__name__")):  # as in `augment.rng`
            yield from map(vars(value).get, names)
