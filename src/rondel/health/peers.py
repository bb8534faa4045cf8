"""A monitor's connections in one job: to the ranks of its host, and to other hosts' monitors."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from rondel.health.connection import Connection


class Peers:
    """A rank goes by its number, and a monitor by its host's first rank. Any thread may use this."""

    def __init__(self, links: dict[int, Connection], local: list[int]) -> None:
        self.links, self.local = links, set(local)
        self.head = None if 0 in self.local else 0  # None on the head itself, and once that has gone
        self.left: set[int] = set()  # ranks for which nobody waits any more
        self.finished: set[int] = set()  # ranks that are no longer watched
        self.changed = threading.Condition()  # by a reply, or the end of a link

    def ranks(self) -> list[int]:
        return [peer for peer in list(self.links) if peer in self.local]

    def active(self) -> list[int]:
        return [rank for rank in self.ranks() if rank not in self.left]

    def hosts(self) -> list[int]:
        return [peer for peer in list(self.links) if peer not in self.local]

    def remove(self, peer: int) -> None:
        with self.changed:
            del self.links[peer]
            if peer == self.head:
                self.head = None
            self.changed.notify_all()

    def send(self, peers: Iterable[int], *message: Any) -> None:
        for peer in peers:
            if link := self.links.get(peer):
                link.send(*message)

    def ask(self, peers: list[int], seconds: int, *request: Any) -> Callable[[], dict[int, Any]]:
        """Send a request. Returns a function that waits up to `seconds` and returns the replies by peer."""
        replies: dict[int, Any] = {}
        pending = set(peers)

        def on_reply(peer: int, reply: Any) -> None:
            with self.changed:
                replies[peer] = reply
                pending.remove(peer)
                self.changed.notify_all()

        def wait() -> dict[int, Any]:
            with self.changed:
                for _ in range(seconds):  # so that a suspension of the job uses up only one second
                    self.changed.wait_for(lambda: self.links.keys().isdisjoint(pending), 1)
                return dict(replies)

        for peer in peers:
            if link := self.links.get(peer):
                link.ask(partial(on_reply, peer), *request)
        return wait
