"""Looking into a user's dataset, for the long lists and the random generators that it holds."""

import ctypes
from collections.abc import Iterator
from types import ModuleType
from typing import Any

_LONG = 1000
_MAX_OWNERS = 10_000
_TYPE_FIELD = object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)  # the last of an object's header


def members(dataset: Any) -> Iterator[Any]:
    """Yield what a dataset holds, nearest first, up to a fixed amount of work."""
    owners, seen = [dataset], {id(dataset)}
    for owner in owners:
        held = owner if type(owner) in (list, tuple, dict) else getattr(owner, "__dict__", None)
        if type(held) not in (list, tuple, dict) or len(held) >= _LONG:  # type: ignore[arg-type]
            continue
        for value in list(held.values() if isinstance(held, dict) else held):  # type: ignore[arg-type]
            yield value
            plain = issubclass(type(value), str | int | float | type | ModuleType)
            if not plain and id(value) not in seen and len(owners) < _MAX_OWNERS:
                seen.add(id(value))
                owners.append(value)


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
