"""Tells whether a dataset is as it was when its workers were forked, without running its code.

A snapshot lists all that the dataset reaches, by identity, with checksums of arrays. What is too large to
compare, or keeps its state outside Python, makes a snapshot partial: such a dataset may have changed.
"""

import array
import ctypes
import gc
import mmap
import operator
import os
import sys
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from google_crc32c import value as crc32c

from rondel.data.generators import GENERATORS, class_dict, field_of, members, mro

# Comparing this much takes about as long as forking new workers.
_MAX_REFERENCES, _MAX_OBJECTS, _MAX_BYTES = 100_000, 5_000, 64 << 20
_CONTAINERS: tuple[Any, ...] = list, tuple, dict, set, frozenset
_CONSTANTS = str, bytes, int, float, range, type(None), ModuleType, np.generic, np.dtype, np.ufunc
_CONSTANTS += torch.dtype, torch.device  # type: ignore[assignment]
_ARRAYS = set(map(id, (np.ndarray, np.memmap, torch.Tensor, torch.nn.Parameter)))
_BUFFERS = set(map(id, (bytearray, array.array)))
_SHARED = ctypes.c_int.__base__, ctypes.Array  # what multiprocessing's Value and Array hold


def _module(kind: type) -> str:
    name = field_of(kind, "__module__")
    return name if type(name) is str else ""


def _is_opaque(kind: type) -> bool:
    """Whether it is, or derives from, a type of an extension module or a proxy of another process."""
    for base in mro(kind):
        module, native = _module(base), type(class_dict(base).get("__new__")) is BuiltinFunctionType
        if module == "multiprocessing.managers" or (
            native and module.partition(".")[0] not in sys.stdlib_module_names
        ):
            return True
    return False


class Snapshot:
    def __init__(self, dataset: Any, collate_fn: Any, *, thorough: bool) -> None:
        """Unless it is `thorough`, it ends at the first thing that it cannot compare."""
        self.partial = False
        self._objects: list[Any] = [dataset, collate_fn]  # keeping them stops their ids from being used again
        self._values: list[Any] = [dict(os.environb)]
        self._bytes = 0
        seen: set[int] = set()
        # Workers see shared memory as it changes, but have read ahead. A collate_fn mostly counts in it.
        for root, shared in (dataset, _SHARED), (collate_fn, ()):
            queue = [root]
            for value in queue:
                if issubclass(type(value), _CONSTANTS) or id(value) in seen:
                    continue
                seen.add(id(value))
                self.partial |= len(seen) > _MAX_OBJECTS
                if len(seen) > _MAX_OBJECTS or (self.partial and not thorough):
                    return
                if issubclass(type(value), shared):  # type: ignore[arg-type]
                    self._add_bytes(np.frombuffer(value, np.uint8))
                parts = self._parts(value)
                self._values.append(len(parts))
                self._objects += parts
                queue += parts

    def _parts(self, value: Any) -> list[Any]:
        kind = type(value)
        if id(kind) in GENERATORS:  # the loader sets their states
            return []
        if _module(kind).startswith("rondel.data."):  # ours never change, but for this
            return [(field_of(value, "__dict__") or {}).get("transform")]
        if id(kind) in _ARRAYS or id(kind) in _BUFFERS:
            self._add_array(np.frombuffer(value, np.uint8) if id(kind) in _BUFFERS else value)
            return []
        if kind is FunctionType or issubclass(kind, type):
            return list(members(value))
        container = next((each for each in _CONTAINERS if issubclass(kind, each)), None)
        length = container.__len__(value) if container else 0
        self._values.append(length)
        if len(self._objects) + length > _MAX_REFERENCES:
            self.partial = True
            return []
        self.partial |= _is_opaque(kind)
        # `members` comes first: it makes Python build an instance's __dict__, which changes its referents.
        return [*members(value), *gc.get_referents(value), *(dict.keys(value) if container is dict else ())]

    def _add_array(self, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided or not value.is_cpu:
                self.partial = True
                return
            self._values.append((value.shape, value.stride(), value.storage_offset(), value.dtype))
            storage = torch.empty(0, dtype=torch.uint8, device="cpu").set_(value.untyped_storage())
            memory = (ctypes.c_char * len(storage)).from_address(storage.data_ptr())
            self._add_bytes(np.frombuffer(memory, np.uint8))  # .numpy() would forbid resizing the tensor
            return
        self._values.append((value.shape, value.dtype))
        owner = value
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if not (isinstance(owner, mmap.mmap) and memoryview(owner).readonly):  # a file, and not a copy
            self._add_bytes(value)

    def _add_bytes(self, value: np.ndarray) -> None:
        if value.dtype.hasobject or self._bytes + value.nbytes > _MAX_BYTES:
            self.partial = True
        else:
            self._bytes += value.nbytes
            self._values.append(crc32c(np.ascontiguousarray(value).ravel().view(np.uint8)))

    def matches(self, other: "Snapshot") -> bool:
        """Whether they agree in all that they could compare."""
        return self._values == other._values and all(map(operator.is_, self._objects, other._objects))
