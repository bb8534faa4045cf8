"""The log over sockets, for jobs that span hosts or have no shared memory.

Entries travel up the tree of ranks to rank 0, whose order is the log's, and come down to every rank. Each hub
holds entries back until somebody can act on them, so a collective costs each host one message each way.
"""

import contextlib
import marshal
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Collection

from rondel import wire
from rondel.errors import PeerError
from rondel.runtime import events
from rondel.runtime.events import Key
from rondel.runtime.tree import Branch

HOLD_SECONDS = 0.2  # the longest that an entry is held back


class Batch:
    """Collects the entries of `ranks`, and decides when they must be passed on."""

    def __init__(self, ranks: Collection[int]) -> None:
        self.entries: list[tuple[int, bytes]] = []
        self._ranks = set(ranks)
        self._posts: dict[Key, dict[int, int]] = {}
        self._waiting: set[int] = set()

    def add(self, rank: int, entry: bytes) -> bool:
        """Returns whether the batch is due."""
        self.entries.append((rank, entry))
        event = events.decode(entry)
        if event.kind == events.WAIT:
            self._waiting.add(rank)
            return self._waiting >= self._ranks
        self._waiting.discard(rank)
        if event.kind == events.LEAVE:
            self._ranks.discard(rank)
        if event.kind not in (events.POST, events.OFFER):
            self._posts.clear()  # the count is off now; what it misses goes when all wait
            return True
        posts = self._posts.setdefault(event.key, {})
        posts[rank] = posts.get(rank, 0) + 1
        if len(posts) < len(self._ranks.intersection(event.key[0]) if event.key[0] else self._ranks):
            return False
        self._waiting -= posts.keys()
        if rest := {rank: count - 1 for rank, count in posts.items() if count > 1}:
            self._posts[event.key] = rest
        else:
            del self._posts[event.key]
        return True


class Hub:
    """A thread in the first rank of a host. It never blocks on one slow reader."""

    def __init__(self, rank: int, branch: Branch, own: wire.Channel) -> None:
        self.messages = 0  # exchanged with the hub of rank 0
        self._parent = branch.parent
        self._links = {**branch.links, rank: own}
        self._below = {**branch.below, rank: [rank]}  # its own rank last: it may close the hub on reading
        self._batch = Batch([rank for ranks in self._below.values() for rank in ranks])
        self._due: float | None = None
        self._unsent = {peer: bytearray() for peer in self._links}
        self._selector = selectors.DefaultSelector()
        for peer, link in self._links.items():
            self._selector.register(link.fileno(), selectors.EVENT_READ, peer)
        self._own = rank
        self._thread = threading.Thread(target=self._serve, name="rondel-hub", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while self._own in self._links and (self._parent is None or self._parent in self._links):
            limit = None if self._due is None else max(0, self._due - time.monotonic())
            for key, _ in self._selector.select(limit):
                self._send(key.data, b"")
                self._receive(key.data)
            if self._due is not None and time.monotonic() >= self._due:
                self._pass_on()
        for link in self._links.values():
            link.close()
        self._selector.close()

    def _receive(self, peer: int) -> None:
        try:
            while message := self._links[peer].receive(0):
                if peer == self._parent:
                    self.messages += 1
                    self._send_down(message)
                else:
                    self._collect(marshal.loads(message))
        except OSError:
            link = self._links.pop(peer)
            self._selector.unregister(link.fileno())
            link.close()
            ranks = self._below.pop(peer, [])
            reasons = ["has died."] + [f"was cut off when rank {peer} ended."] * len(ranks)
            self._collect(
                [(r, events.encode(events.LEAVE, note=why)) for r, why in zip(ranks, reasons, strict=False)]
            )

    def _collect(self, entries: list[tuple[int, bytes]]) -> None:
        if sum(self._batch.add(rank, entry) for rank, entry in entries):
            self._pass_on()
        elif entries and self._due is None:
            self._due = time.monotonic() + HOLD_SECONDS

    def _pass_on(self) -> None:
        message = marshal.dumps(self._batch.entries)
        self._batch.entries, self._due = [], None
        if self._parent is None:
            self._send_down(message)
        else:
            self.messages += 1
            self._send(self._parent, wire.frame(message))

    def _send_down(self, message: bytes) -> None:
        for child in self._below:
            self._send(child, wire.frame(message))

    def _send(self, peer: int, data: bytes) -> None:
        unsent = self._unsent[peer]
        waited = bool(unsent)
        unsent += data
        if unsent and peer in self._links:
            link = self._links[peer]
            with contextlib.suppress(OSError):  # full, or closed, which reading will show
                del unsent[: link.socket.send(unsent, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)]
            if waited != bool(unsent):
                self._selector.modify(
                    link.fileno(), selectors.EVENT_READ | selectors.EVENT_WRITE * bool(unsent), peer
                )

    def join(self) -> None:
        self._thread.join(5)


class SocketLog:
    """One rank's end. `wait` raises PeerError(rank) when the rank that brought it the log has gone."""

    def __init__(self, rank: int, branch: Branch) -> None:
        self._rank, self._source = rank, branch.parent or 0
        self.hub = None
        if branch.below or branch.parent is None:
            self._link, theirs = map(wire.Channel, socket.socketpair())
            self.hub = Hub(rank, branch, theirs)
        else:
            self._link = branch.links[branch.parent]
        self._entries: deque[tuple[int, bytes]] = deque()
        self._position = self._received = 0
        self._receiving = False
        self._news = threading.Condition()
        self._summons = threading.Event()

    def append(self, entry: bytes) -> bool:
        with contextlib.suppress(OSError):  # `wait` reports it, after what has arrived is read
            self._link.send(marshal.dumps([(self._rank, entry)]))
        return True

    def meet(self, entry: bytes, head: int, members: int, patience: float) -> int:
        return self.append(entry)

    def read(self) -> tuple[int, bytes] | None:
        if not self._entries:
            return None
        self._position += 1
        return self._entries.popleft()

    def position(self) -> int:
        return self._position

    def wait(self, position: int, limit: float, spin: bool) -> bool:
        with self._news:  # one thread receives, and the others wait for its news
            if not self._news.wait_for(lambda: self._received > position or not self._receiving, limit):
                return False
            if self._received > position:
                return True
            self._receiving = True
        try:
            message = self._link.receive(limit)
            if message:
                entries = marshal.loads(message)
                self._entries += entries
                self._received += len(entries)
            return message is not None
        except OSError:
            raise PeerError(self._source) from None
        finally:
            with self._news:
                self._receiving = False
                self._news.notify_all()

    def summon(self, rank: int) -> None:
        self._summons.set()

    def await_summons(self, limit: float) -> bool:
        summoned = self._summons.wait(limit)
        self._summons.clear()
        return summoned

    def leave(self) -> None:
        self._link.close()
        if self.hub:
            self.hub.join()
