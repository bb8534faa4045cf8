"""Whom a watchdog talks to: the ranks of its host, and other hosts' watchdogs."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterable
from typing import Any

from rondel.net import wire


def in_thread(work: Callable[..., object], *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


class Peers:
    """A peer leaves `links` when its connection ends. Any thread may use this."""

    def __init__(self, links: dict[int, wire.Channel], here: list[int]) -> None:
        self.links, self.here = links, set(here)
        self.head = None if 0 in self.here else 0  # None on the head itself, and once that has gone
        self.left: set[int] = set()  # ranks for which nobody waits any more
        self.finished: set[int] = set()  # ranks that are no longer watched

    def ranks(self) -> list[int]:
        return [peer for peer in list(self.links) if peer in self.here]

    def hosts(self) -> list[int]:
        return [peer for peer in list(self.links) if peer not in self.here]

    def send(self, peers: Iterable[int], *message: Any) -> None:
        data = json.dumps(message).encode()
        for peer in peers:
            if link := self.links.get(peer):
                with contextlib.suppress(OSError):  # its reader finds out
                    link.send(data)
