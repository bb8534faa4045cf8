"""send and recv. Each direction and tag between two ranks is a queue of its own, so their order is free."""

import ctypes
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from rondel.agreement import events
from rondel.agreement.events import Key, Spec
from rondel.agreement.notes import Notes
from rondel.backend import calls
from rondel.backend.loopback import Loopback
from rondel.backend.work import Work
from rondel.compat.distributed import SourceRank
from rondel.errors import HorovodInternalError
from rondel.runtime import cached_calls, layouts
from rondel.runtime.call import Call
from rondel.runtime.engine import Engine
from rondel.runtime.group import Group

_MOST_IN_NOTE = 256  # bytes that travel with the agreement, in a job whose monitors decide


class _Transfer(SourceRank, Work):
    def __init__(self, engine: Engine, call: Call, tensor: Tensor, sources: list[int]) -> None:
        """`sources` holds the sender, once that is known."""
        super().__init__(engine, call, [tensor])
        self._sources = sources

    def wait(self, timeout: timedelta | None = None) -> bool:
        super().wait(timeout)
        if not self._sources:
            raise HorovodInternalError("the group was destroyed before any rank sent to this recv.")
        return True

    def source_rank(self) -> int:
        if not self._sources:
            self.wait()
        return self._sources[0]


class PointToPoint:
    """Ranks are counted within `group`."""

    def __init__(self, group: Group, name: str) -> None:
        self._group, self._name = group, name
        self._pair = lru_cache(maxsize=1024)(self._make_pair)
        self._cached: dict[Any, tuple[Key, Spec, Any]] = {}  # by the pair and the tensor's traits
        self._loopback = Loopback(group.index)

    def send(self, tensor: Tensor, target: int, tag: int) -> dist.Work:
        me = self._group.index
        return self._loopback.send(tensor, tag) if target == me else self._start(tensor, me, target, tag)

    def recv(self, tensor: Tensor, source: int, tag: int) -> dist.Work:
        me = self._group.index
        return self._loopback.recv(tensor, tag) if source == me else self._start(tensor, source, me, tag)

    def _start(self, tensor: Tensor, source: int, target: int, tag: int) -> Work:
        """This rank is the source or the target."""
        group, engine, pair = self._group, self._group.engine, self._pair(source, target, tag)
        sender, traits = group.members[source], (pair, layouts.traits(tensor))
        if (known := self._cached.get(traits)) and tensor.data_ptr():
            key, spec, native = known
            call = Call(key, spec, None, partial(self._move, pair, [tensor], sender), cached=(native, tensor))
            return _Transfer(engine, engine.defer(call), tensor, [source])
        described = calls.counted(tensor, tensor.numel())

        def build(tensors: list[Tensor]) -> Call:
            call = pair.call(events.P2P, None, partial(self._move, pair, tensors, sender), tensors=described)
            call.passive = self._in_note(tensor)
            if call.passive and source == group.index:
                call.note = ctypes.string_at(tensors[0].data_ptr(), tensor.nbytes)
            return call

        call = build([layouts.plain(tensor)]) if source == group.index else calls.writing([tensor], build)
        start = engine.defer if group.routes.local and tensor.is_cpu else engine.submit
        if start(call).deferred and traits[1] and tensor.is_contiguous():
            if len(self._cached) >= cached_calls.MOST_CACHED:
                self._cached.clear()
            if native := cached_calls.prepare(pair, call, tensor, tensor, root=sender):
                self._cached[traits] = call.key, call.spec, native
        return _Transfer(engine, call, tensor, [source])

    def _in_note(self, tensor: Tensor) -> bool:
        return not self._group.routes.local and tensor.is_cpu and tensor.nbytes <= _MOST_IN_NOTE

    def _move(self, pair: Group, tensors: list[Tensor], sender: int, notes: Notes) -> None:
        if not self._in_note(tensor := tensors[0]):
            pair.transport(tensor.device).broadcast(tensors, pair.members.index(sender))
        elif sender != pair.engine.rank:
            ctypes.memmove(tensor.data_ptr(), notes[sender], tensor.nbytes)

    def receive_any(self, tensor: Tensor, tag: int) -> Work:
        group, sources = self._group, list[int]()
        if group.size == 1:
            raise HorovodInternalError("this group has no other rank to send to this recv.")

        def build(tensors: list[Tensor]) -> Call:
            def perform(notes: Notes) -> None:
                (sender,) = notes.keys() - {group.engine.rank}
                sources.append(group.members.index(sender))
                self._move(self._pair(sources[0], group.index, tag), tensors, sender, notes)

            key = group.key(events.P2P, None)[0], self._space(group.index, tag) + events.ANY_SOURCE, None
            return Call(key, (events.P2P, {}, described), None, perform, entry_kind=events.RECV_ANY)

        described = calls.counted(tensor, tensor.numel())
        return _Transfer(group.engine, group.engine.submit(calls.writing([tensor], build)), tensor, sources)

    def close(self) -> None:
        """Withdraw each recv from any rank, or it could take a send in a later group of this name."""
        for call in self._group.engine.calls():
            if call.entry_kind == events.RECV_ANY and call.key[1].split()[0] == self._name:
                self._group.engine.cancel(call)

    def _space(self, target: int, tag: int) -> str:
        return f"{self._name} to {target} tag {tag}"

    def _make_pair(self, source: int, target: int, tag: int) -> Group:
        group = self._group
        if not (0 <= source < group.size and 0 <= target < group.size):
            raise ValueError(
                f"rank {source} cannot send to rank {target}. Name one of the group's {group.size} ranks."
            )
        members = tuple(sorted([group.members[source], group.members[target]]))
        return Group(group.engine, group.routes, members, self._space(target, tag), group.owner)
