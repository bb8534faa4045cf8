"""Some or all ranks of a job, as one rank sees them."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from rondel.agreement.events import Key
from rondel.agreement.notes import Notes
from rondel.runtime.call import Call, keep_notes
from rondel.runtime.engine import Engine
from rondel.transport.interface import Transport
from rondel.transport.routes import Routes


class Group:
    def __init__(
        self,
        engine: Engine,
        routes: Routes,
        members: tuple[int, ...],
        space: str | None,
        owner: Hashable = None,
    ) -> None:
        self.engine, self.routes, self.members, self.size = engine, routes, members, len(members)
        self.index = members.index(engine.rank)
        self._id = None if self.size == len(engine.hosts) and members == tuple(range(self.size)) else members
        self._space = space
        self.owner = owner or (routes.new_owner(space, members) if space else members)  # of its connections
        self._transports: dict[torch.device, Transport] = {}

    def key(self, kind: str, name: str | None) -> Key:
        return self._id, self._space or kind, name if name is None else str(name)

    def transport(self, device: torch.device) -> Transport:
        """For use inside a call's `perform`."""
        if device not in self._transports:
            self._transports[device] = self.routes.find(self.members, device, self.owner)
        return self._transports[device]

    def release(self) -> None:
        """End its threads and connections. None of its calls may be pending."""
        self._transports.clear()
        self.routes.release(self.owner)

    def call(
        self,
        kind: str,
        name: str | None,
        perform: Callable[[Notes], Any] = keep_notes,
        options: dict[str, Any] | None = None,
        tensors: tuple[Any, ...] = (),
        note: Any = None,
    ) -> Call:
        """With no `perform`, the call only waits for all members, and its result is their notes."""
        return Call(self.key(kind, name), (kind, options or {}, tensors), note, perform)
