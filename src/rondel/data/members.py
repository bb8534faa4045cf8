"""Looking into a user's dataset, for the long lists and the random generators that it uses."""

import ctypes
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_LONG = 1000
_MAX_OWNERS = 10_000
# These draw from the global generators, so their code need not be searched.
_LIBRARIES = sys.stdlib_module_names | {"numpy", "rondel", "torch", "torchvision"}
_TYPE_FIELD = object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)  # the last of an object's header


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
    if type(held) not in (list, tuple, dict) or len(held) >= _LONG:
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


def _api(name: str, result: Any, *more: Any) -> Any:
    """A function of CPython's stable API, with its object passed as a bare address."""
    return ctypes.PYFUNCTYPE(result, ctypes.c_void_p, *more)((name, ctypes.pythonapi))


_list_item = _api("PyList_GetItem", ctypes.c_void_p, ctypes.c_ssize_t)
_tuple_item = _api("PyTuple_GetItem", ctypes.c_void_p, ctypes.c_ssize_t)
_tuple_size = _api("PyTuple_Size", ctypes.c_ssize_t)
_type = _api("PyObject_Type", ctypes.py_object)
_repr = _api("PyObject_Repr", ctypes.py_object)
_float = _api("PyFloat_AsDouble", ctypes.c_double)
_encode = _api("PyUnicode_AsEncodedString", ctypes.py_object, ctypes.c_char_p, ctypes.c_char_p)


def _copy(address: int) -> Any:
    kind = _type(address)
    if kind is str:
        return _encode(address, b"utf-8", b"surrogatepass").decode("utf-8", "surrogatepass")
    if kind is int:
        return int(_repr(address))
    if kind is float:
        return _float(address)
    if kind is tuple:
        return tuple(_copy(_tuple_item(address, place)) for place in range(_tuple_size(address)))
    return ctypes.cast(address, ctypes.py_object).value


class _SharedList(list[Any]):
    """What a long list becomes in a forked worker: it hands out copies of its strings, numbers and tuples.

    Taking the object itself writes to its reference count, which makes the worker copy the page around it,
    and so in time the whole list.
    """

    __slots__ = ()  # which keeps the layout of a list

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return super().__getitem__(place)
        return _copy(_list_item(id(self), range(len(self))[place]))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (self[:],)


def share_lists(dataset: Any) -> None:
    """In a forked worker, keep the dataset's long lists in the pages that it shares with its parent."""
    for value in members(dataset):
        if type(value) is list and len(value) >= _LONG and type(value[0]) in (str, int, float, tuple):
            # Python refuses `value.__class__ = ...` for a list, and a copy would touch every item.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(_SharedList))
            ctypes.c_void_p.from_address(id(value) + _TYPE_FIELD).value = id(_SharedList)
