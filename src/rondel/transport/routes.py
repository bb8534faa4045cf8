"""Chooses the transport for each group and device."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch

from rondel import settings
from rondel.errors import StartError, name_ranks
from rondel.messages import say_once
from rondel.rendezvous import Meeting
from rondel.transport.gloo import Gloo
from rondel.transport.interface import Tick, Transport
from rondel.transport.staged import Staged

if TYPE_CHECKING:
    from rondel.transport.shm import Host

NATIVE = find_spec("rondel._core") is not None
_NO_CORE = (
    "has no native core, since rondel was installed without a C++ compiler. To get it, install a compiler "
    "(such as g++) and Python's headers, then repeat the pip install with --force-reinstall --no-deps "
    "--no-cache-dir"
)


class Routes:
    """Collective to construct."""

    def __init__(self, meeting: Meeting, tick: Tick) -> None:
        self._meeting, self._tick = meeting, tick
        self._transports: dict[tuple[int, ...], Transport] = {}
        self.host = self._share_memory()
        self.local = self.host is not None and len(meeting.hosts) == 1
        self.name = "shared memory" if self.local else "Gloo"
        self.rdma = False

    def _share_memory(self) -> "Host | None":
        meeting = self._meeting
        wishes = meeting.exchange("transport", [settings.transport(), None if NATIVE else _NO_CORE])
        if any(wish == "gloo" for wish, _ in wishes):
            return None
        obstacles = [obstacle for _, obstacle in wishes]
        if not any(obstacles):
            from rondel.transport import shm

            host, obstacles = shm.share(meeting, self._tick)
            if host:
                return host
        first = next(filter(None, obstacles))
        cause = f"{name_ranks(rank for rank, text in enumerate(obstacles) if text == first)}: {first}."
        if any(wish == "shm" for wish, _ in wishes):
            raise StartError(f"RONDEL_TRANSPORT=shm cannot be met. {cause}")
        if meeting.rank == 0:
            say_once(f"using Gloo, which is slower than shared memory. {cause}")
        return None

    def find(self, members: tuple[int, ...], device: torch.device) -> Transport:
        """Collective among `members` the first time, so call it only for an agreed collective."""
        if members not in self._transports:
            if self.host and any(set(members) <= set(host) for host in self._meeting.hosts):
                self._transports[members] = self.host.transport(members)
            else:
                self._transports[members] = Gloo(self._meeting, members, self._tick)
        transport = self._transports[members]
        return transport if device.type == "cpu" else Staged(transport)

    def close(self) -> None:
        self._transports.clear()
        self.host = None
