"""A copy of a value, as a tree of plain data beside a list of tensors.

The tree is also what a checkpoint stores, so its tags may be added to but never changed. A node is None, a
bool, a number, a string, or a list that begins with a tag.
"""

import argparse
import base64
import copy
import ctypes
import pathlib
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from rondel.compat.serialization import MODULE_VERSIONS, copy_all, sparse_parts
from rondel.runtime.layouts import dtype_name

_PLAIN = frozenset((type(None), bool, int, float, str))
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_PARALLEL_ELEMENTS = 1 << 15  # from which torch copies on several threads
_TRAITS = attrgetter("dtype", "shape", "device")
DTYPES = {dtype_name(kind): kind for kind in vars(torch).values() if type(kind) is torch.dtype}


@dataclass
class ByRank:
    """Every rank's value of a PerRank. None in a checkpoint whose ranks write their own."""

    values: Sequence[Any] | None


class Partition(dict[int, dict[str, Any]]):
    """This rank's entries of an optimizer's state. The other ranks hold the rest."""


def is_dtensor(value: Any) -> TypeGuard[Any]:
    return isinstance(
        value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    )  # a slow import


def _array_parts(array: Any) -> tuple[Any, ...]:
    raw = np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    return torch.from_numpy(raw), array.dtype.str, array.shape if type(array) is np.ndarray else None


def _array(raw: Tensor, dtype: str, shape: tuple[int, ...] | None) -> Any:
    flat = np.frombuffer(raw.numpy(), dtype)  # which refuses a dtype that holds objects
    return flat[0] if shape is None else flat.reshape(shape)


def _sparse(indices: Tensor, values: Tensor, shape: torch.Size, coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, check_invariants=True, is_coalesced=coalesced
    )


# For each other type: its tag, how to turn a value into simpler ones, and how to make it again from those.
_CODECS: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    bytes: ("bytes", lambda data: base64.b64encode(data).decode(), base64.b64decode),
    complex: ("complex", attrgetter("real", "imag"), lambda parts: complex(*parts)),
    range: ("range", attrgetter("start", "stop", "step"), lambda parts: range(*parts)),
    deque: ("deque", lambda items: (list(items), items.maxlen), lambda parts: deque(*parts)),
    argparse.Namespace: ("Namespace", vars, lambda fields: argparse.Namespace(**fields)),
    pathlib.PosixPath: ("Path", str, pathlib.Path),
    torch.dtype: ("dtype", dtype_name, DTYPES.__getitem__),
    torch.device: ("device", str, torch.device),
    Parameter: ("Parameter", attrgetter("data", "requires_grad"), lambda parts: Parameter(*parts)),
    Tensor: ("sparse", lambda t: (*sparse_parts(t), t.shape, t.is_coalesced()), lambda p: _sparse(*p)),
    ByRank: ("by_rank", attrgetter("values"), ByRank),
    np.ndarray: ("ndarray", _array_parts, lambda parts: _array(*parts)),
}
_BUILDERS = {tag: build for tag, _, build in _CODECS.values()}


def _codec(value: Any) -> tuple[Any, ...] | None:
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return _CODECS[np.ndarray] if value.dtype.kind not in "OV" and value.itemsize else None
    return None if type(value) is Tensor and not value.is_sparse else _CODECS.get(type(value))


def by_reference(value: Any) -> Any:
    return value


def set_pickled_state(self: object, attributes: dict[str, Any]) -> None:
    """A `__setstate__` that knows the attribute names in older pickles."""
    renamed = {"_shelf": "_double_buffer", "_shelves": "_double_buffers", "strangers": "opaque"}
    vars(self).update({renamed.get(name, name): value for name, value in attributes.items()})


def key_of(path: tuple[Any, ...]) -> str:
    """With the value's name before it, this is the key that torch.distributed.checkpoint would give."""
    return "".join(f".{step}" for step in path)


class Snapshot:
    """`opaque` holds the objects that the tree cannot describe, each with the keys that lead to it.

    `shards` holds this rank's part of what is sharded. `placements` has, for each DTensor, its device type,
    and for each dimension of its mesh the dimension that is sharded over it, or None.
    """

    reserved = False  # by the checkpoint writer, so not to be overwritten
    _layouts: list[Any] | None = None  # of the tensors that were last copied
    placements: dict[str, list[Any]] | None = None  # None if nothing is sharded

    def __init__(self, tree: Any = None, tensors: list[Tensor] | None = None, placements: Any = None) -> None:
        self.tree, self.tensors, self.placements = tree, tensors or [], placements
        self.opaque: list[tuple[tuple[Any, ...], Any]] = []
        self.shards: dict[str, Any] = {}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        set_pickled_state(self, {"shards": {}} | attributes)

    @property
    def sharded(self) -> bool:
        return self.placements is not None

    def take(self, value: Any, keep: Callable[[Any], Any], one_thread: bool = False) -> None:
        """Copy `value` into the memory of the last copy: allocating would cost more than copying."""
        if type(value) in _PLAIN and not (self.tensors or self.opaque or self.sharded):
            self.tree = value
            return
        sources: list[Tensor] = []
        opaque, sharded, partitioned = [], dict[str, Any](), False

        def describe(value: Any, path: tuple[Any, ...]) -> Any:
            nonlocal partitioned
            kind = type(value)
            if kind in _PLAIN:
                return value
            if kind is Tensor and value.layout is torch.strided and not (value.is_quantized or value.is_meta):
                sources.append(value)
                return ["tensor", len(sources) - 1, "cpu" if value.is_cpu else value.device.type]
            if (tag := _TAGS.get(kind)) in _SEQUENCES:
                return [tag, [describe(item, (*path, index)) for index, item in enumerate(value)]]
            if tag:
                keys, items = list(value), list(value.values())
                if not _PLAIN.issuperset(map(type, items)):
                    items = [describe(item, (*path, key)) for key, item in value.items()]
                if (versions := getattr(value, MODULE_VERSIONS, None)) is not None:
                    versions = describe(versions, path)
                if not _PLAIN.issuperset(map(type, keys)):
                    keys = [describe(key, path) for key in keys]
                return [tag, keys, items, versions]
            if codec := _codec(value):
                tag, simplify, _ = codec
                return [tag, describe(simplify(value), path)]
            if kind is Partition:
                partitioned = True
                for number, entries in value.items():
                    sharded.update({key_of((*path, number, name)): item for name, item in entries.items()})
                return ["partition", key_of(path)]
            if is_dtensor(value):
                if (key := key_of(path)) in sharded:
                    raise ValueError(f"two DTensors of the state would be saved as {key[1:]!r}. Rename one.")
                sharded[key] = value
                return ["shard", key]
            opaque.append((path, keep(value)))
            return ["stranger", len(opaque) - 1]  # the tag of an opaque object

        tree, old = describe(value, ()), iter(self.tensors)
        with torch.no_grad():
            tensors, layouts = self.tensors, [*map(_TRAITS, sources), *map(Tensor.stride, sources)]
            if layouts != self._layouts:
                tensors = [_buffer_for(source, next(old, None)) for source in sources]
            if sources:
                (_copy_on_one_thread if one_thread else copy_all)(tensors, sources)
            self.shards = {key: _copy_shard(shard, self.shards.get(key)) for key, shard in sharded.items()}
        self.placements = None
        if sharded or partitioned:
            self.placements = {
                key: _placements(key, each) for key, each in sharded.items() if is_dtensor(each)
            }
        self.tree, self.tensors, self.opaque, self._layouts = tree, tensors, opaque, layouts

    @torch.inference_mode(False)  # or the tensors could not be trained or changed later
    def value(
        self, keep: Callable[[Any], Any] = by_reference, share: bool = False, to_device: bool = True
    ) -> Any:
        """A new copy. With `share` it takes the snapshot's own tensors, which uses the snapshot up."""

        def shard(key: str) -> Any:
            return self.shards[key] if share else _copy_shard(self.shards[key], None)

        def build(node: Any) -> Any:
            if type(node) is not list:
                return node
            tag, first, *rest = node
            if tag == "tensor":
                tensor = self.tensors[first]
                if to_device and tensor.device.type != rest[0] and torch.accelerator.is_available():
                    return tensor.to(rest[0])  # it comes from a file
                return tensor if share else tensor.clone()
            if tag == "stranger":
                return keep(self.opaque[first][1])
            if tag == "shard":
                return shard(first)
            if tag == "partition":
                state: dict[int, dict[str, Any]] = {}
                for key in self.shards:
                    if key.startswith(f"{first}."):
                        number, _, name = key[len(first) + 1 :].partition(".")
                        state.setdefault(int(number), {})[name] = shard(key)
                return dict(sorted(state.items()))
            if tag in _SEQUENCES:
                return _SEQUENCES[tag]([build(item) for item in first])
            if tag in _MAPPINGS:
                mapping = _MAPPINGS[tag](dict(zip(map(build, first), map(build, rest[0]), strict=True)))
                if rest[1] is not None:
                    setattr(mapping, MODULE_VERSIONS, build(rest[1]))
                return mapping
            return _BUILDERS[tag](build(first))

        return build(self.tree)


def _copy_on_one_thread(targets: list[Tensor], sources: list[Tensor]) -> None:
    """While the writer has a core, torch's threads would wait a time slice for it at each tensor."""
    for target, source in zip(targets, sources, strict=True):
        large = source.is_cpu and source.numel() >= _PARALLEL_ELEMENTS
        if large and source.stride() == target.stride() and not (source.is_conj() or source.is_neg()):
            ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
        else:
            target.copy_(source)


def _buffer_for(source: Tensor, old: Tensor | None) -> Tensor:
    if old is not None and _layout(old) == _layout(source):
        return old
    with torch.inference_mode(False):  # or only commits in that mode could write to it
        return torch.empty_like(source).resolve_conj().resolve_neg()


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device


def _copy_shard(shard: Any, old: Any) -> Any:
    if not isinstance(shard, Tensor):
        return copy.deepcopy(shard)
    if not is_dtensor(shard):
        return _buffer_for(shard, old if type(old) is Tensor else None).copy_(shard)
    alike = is_dtensor(old) and (old.device_mesh, old.placements) == (shard.device_mesh, shard.placements)
    buffer: Any = _buffer_for(shard, old if alike else None)
    buffer.to_local().copy_(shard.to_local())
    return buffer


def _placements(key: str, tensor: Any) -> list[Any]:
    if any(each.is_partial() for each in tensor.placements):
        raise ValueError(f"the DTensor {key[1:]!r} of the state is a partial sum. Redistribute it first.")
    return [tensor.device_mesh.device_type, *(getattr(each, "dim", None) for each in tensor.placements)]


class DoubleBuffer:
    """The last snapshot of one value. While that is being written to disk, the next uses a second buffer."""

    def __init__(self, keep: Callable[[Any], Any]) -> None:
        """`keep` copies an opaque object, or returns it."""
        self.last = Snapshot()
        self._all, self._keep = [self.last], keep

    def put(self, value: Any, spare: Snapshot | None = None) -> None:
        """`spare` is not overwritten."""
        if not (free := next((each for each in self._all if not each.reserved and each is not spare), None)):
            self._all.append(free := Snapshot())
        writing = torch.get_num_threads() > 1 and any(each.reserved for each in self._all)
        free.take(value, self._keep, one_thread=writing)
        self.last = free

    def get(self, snapshot: Snapshot | None = None) -> Any:
        return (snapshot or self.last).value(self._keep)
