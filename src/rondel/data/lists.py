"""Keeps a dataset's long lists in the pages that a forked worker shares with its rank.

Taking an item from a list writes to the item's reference count. The worker then copies the page around it,
and in time the whole list. So a worker reads the item through its address, and hands out a copy.

For that the list itself is given another class. A stand-in would be missed by the other names that the list
has, and by code that needs a real list; and to fill a new list would touch every item. This is safe because:

- `_SharedList` adds no field to `list`, so this is what `value.__class__ = _SharedList` does, which Python
  allows only if both classes are written in Python;
- the items stay where they are, so all else that a list does still works, also from C;
- an address is used only while the list holds the item, and no other thread could replace it;
- it happens only in a worker, and a pickle or a copy is a plain list again.
"""

import ctypes
import operator
import threading
from typing import Any

from rondel.data.generators import LONG, members

_TYPE_FIELD = object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)  # the last of an object's header
_own_threads = 0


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
    __slots__ = ()  # which keeps the layout of a list

    def __getitem__(self, place: Any) -> Any:
        if hasattr(place, "__index__") and threading.active_count() <= _own_threads:
            place, length = operator.index(place), len(self)
            if -length <= place < length:
                return _copy(_list_item(id(self), place % length))
        return super().__getitem__(place)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (self[:],)


def share_lists(dataset: Any) -> None:
    """Call this in a forked worker, before the dataset has run there."""
    global _own_threads
    _own_threads = threading.active_count()
    for value in members(dataset):
        if type(value) is list and len(value) >= LONG and type(value[0]) in (str, int, float, tuple):
            type_field = ctypes.c_void_p.from_address(id(value) + _TYPE_FIELD)
            assert type_field.value == id(list), "this Python lays out its objects in an unknown way"
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(_SharedList))  # an instance holds its class
            type_field.value = id(_SharedList)
