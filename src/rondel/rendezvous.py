"""Brings the ranks of a job together: a store, a secret, and an address at which each can be reached."""

import itertools
import os
import socket
from dataclasses import dataclass, field
from typing import Any

from rondel import placement, settings, wire
from rondel.errors import StartError, name_ranks
from rondel.store import Store, StoreServer

_meetings = itertools.count()


@dataclass
class Meeting:
    launcher: str
    rank: int
    size: int
    store: Store
    secret: bytes
    server: StoreServer | None = None
    hosts: list[list[int]] = field(default_factory=list)  # the ranks of each host, by lowest rank
    host_names: list[str] = field(default_factory=list)  # by rank
    address: str = "127.0.0.1"  # where every other rank can reach this one
    interface: str = "lo"

    def exchange(self, topic: str, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order. Each topic serves once."""
        self.store.set(f"{topic}/{self.rank}", value)
        keys = [f"{topic}/{rank}" for rank in range(self.size)]
        found = self.store.get(keys, settings.start_timeout())
        if missing := [rank for rank, key in enumerate(keys) if key not in found]:
            raise StartError(
                f"{name_ranks(missing)} did not call init() within {settings.start_timeout():g} s. "
                "Call it on every rank, or allow more time with HOROVOD_START_TIMEOUT."
            )
        return [found[key] for key in keys]

    def close(self) -> None:
        self.store.close()
        if self.server:
            self.server.close()


def meet(torch_store: Any = None, rank: int | None = None, size: int | None = None) -> Meeting:
    """Collective. `init_process_group` passes its store, rank and size; `hvd.init` passes nothing."""
    place = placement.find()
    server = None
    if place.launcher == "rondel":
        address, _, port = os.environ["RONDEL_STORE"].rpartition(":")
        secret = bytes.fromhex(os.environ["RONDEL_SECRET"])
    else:
        address, secret = "127.0.0.1", os.urandom(32)
        server = StoreServer(address, secret)
        port = str(server.port)
    store = Store(wire.dial(address, int(port), secret), f"{next(_meetings)}/")
    meeting = Meeting(place.launcher, place.rank, place.size, store, secret, server)
    meeting.host_names = meeting.exchange("host", socket.gethostname())
    meeting.hosts = [list(range(place.size))]
    return meeting
