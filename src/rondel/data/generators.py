"""Looking into a user's dataset, for the long lists and the random generators that it uses."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

LONG = 1000  # a container of this many items is data, and is not looked into
_MAX_OWNERS = 10_000
# These draw from the global generators, so their code need not be searched.
_LIBRARIES = sys.stdlib_module_names | {"numpy", "rondel", "torch", "torchvision"}


def members(dataset: Any, *, through_code: bool = False) -> Iterator[Any]:
    """Yield what a dataset holds, or its code names too, nearest first, up to a fixed amount of work."""
    owners, seen = [dataset], {id(dataset)}
    for owner in owners:
        for value in (*_held(owner), *(_named(owner) if through_code else ())):
            yield value
            plain = issubclass(type(value), str | int | float | ModuleType)
            if not plain and id(value) not in seen and len(owners) < _MAX_OWNERS:
                seen.add(id(value))
                owners.append(value)


def _held(owner: Any) -> Iterable[Any]:
    held: Any = owner if type(owner) in (list, tuple, dict) else getattr(owner, "__dict__", None)
    if type(held) not in (list, tuple, dict) or len(held) >= LONG:
        return ()
    return held.values() if type(held) is dict else held


def _named(owner: Any) -> Iterator[Any]:
    """An object's class, a class's attributes, and the variables that a function uses."""
    kind = type(owner)
    if kind is partial:
        yield from (owner.func, owner.args, owner.keywords)
    elif kind in (MethodType, staticmethod, classmethod):
        if _is_users(getattr(owner, "__module__", None)):
            yield from (owner.__func__, getattr(owner, "__self__", None))
    elif kind is not FunctionType and not issubclass(kind, type):
        yield kind
    elif _is_users(owner.__module__):
        yield from _variables(owner) if kind is FunctionType else (*vars(owner).values(), *owner.__bases__)


def _is_users(module: Any) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def _variables(function: FunctionType) -> Iterator[Any]:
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
        if type(value) is ModuleType and _is_users(value.__name__):  # as in `augment.jitter(x)`
            yield from map(vars(value).get, names)
