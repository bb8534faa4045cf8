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
from collections import Counter, deque
from collections.abc import Callable, Collection

from rondel.bootstrap.tree import Branch
from rondel.errors import PeerError
from rondel.net import wire
from rondel.runtime import events
from rondel.runtime.events import Event, Key
from rondel.runtime.matcher import Matcher

HOLD_SECONDS = 0.2  # after this, entries go on anyway, so that a timeout can tell who is missing

Entries = list[tuple[int, bytes]]  # each with its rank


class Batch:
    """Holds the entries of `ranks` back until a matcher of those ranks alone says that a call is complete.

    On rank 0 that matcher sees the whole log. Elsewhere it sees one host's part, which is enough for a hint.
    """

    def __init__(self, ranks: Collection[int], whole: bool) -> None:
        self._entries: Entries = []
        self._ranks, self._whole, self._matcher = set(ranks), whole, Matcher(sorted(ranks))
        self.blocked: dict[int, Key] = {}  # since the last message from rank 0, which may have freed them

    def take(self) -> bytes:
        """All that has been collected, as a message. Equal entries, the usual case, are encoded once."""
        entries, self._entries, alike = self._entries, [], dict[bytes, bytes]()
        return marshal.dumps([(rank, alike.setdefault(entry, entry)) for rank, entry in entries])

    def add(self, rank: int, entry: bytes) -> bool:
        """Returns whether the batch must be passed on now."""
        self._entries.append((rank, entry))
        event = events.decode(entry)
        verdicts = self._matcher.feed(rank, event if self._whole else self._restrict(rank, event))
        if event.kind == events.WAIT and not self._whole:
            self.blocked[rank] = event.key
            if len(self.blocked) + len(self._matcher.left) < len(self._ranks):
                return bool(verdicts)
            if set(self.blocked.values()) == {event.key}:
                # All have made this call. What is left over stems from one that rank 0's matcher dropped.
                self._matcher.forget(self._restrict(rank, event).key)
            return True
        self.blocked.pop(rank, None)
        return bool(verdicts) or event.kind not in (*events.CALLS, events.WAIT)

    def _restrict(self, rank: int, event: Event) -> Event:
        """The event as if its call had only this host's members. A send may be for a RECV_ANY anywhere."""
        if event.spec and event.spec[0] == events.P2P:
            return event._replace(kind=events.POST, key=((rank,), events.P2P, None))
        if not (event.key and event.key[0]):
            return event
        members, space, name = event.key
        return event._replace(
            key=(tuple(filter(self._ranks.__contains__, members)), f"{members} {space}", name)
        )


class Hub:
    """In the first rank of a host. It never blocks on one slow reader.

    Its thread serves the sockets. Its own rank calls it directly, which saves waking that thread twice.
    """

    def __init__(self, rank: int, branch: Branch, deliver: Callable[[Entries | None], None]) -> None:
        """`deliver` gets the log for this rank, and None once no more can come."""
        self.messages, self.bytes = Counter[int](), Counter[int]()  # both ways, by the rank at the other end
        self._parent, self._deliver = branch.parent, deliver
        self._links, self._below = dict(branch.links), dict(branch.below)
        self._batch = Batch([rank, *(below for ranks in self._below.values() for below in ranks)], rank == 0)
        self._due: float | None = None
        self._unsent = {peer: bytearray() for peer in self._links}
        self._lock = threading.Lock()
        self._selector = selectors.DefaultSelector()
        self._stop, self._stopped = socket.socketpair()
        self._selector.register(self._stopped, selectors.EVENT_READ)
        for peer, link in self._links.items():
            self._selector.register(link.fileno(), selectors.EVENT_READ, peer)
        self._thread = threading.Thread(target=self._serve, name="rondel-hub", daemon=True)
        self._thread.start()

    def add(self, rank: int, entry: bytes) -> None:
        with self._lock:
            self._collect([(rank, entry)])

    def close(self) -> None:
        with self._stop, contextlib.suppress(OSError):  # it has ended by itself
            self._stop.send(b".", socket.MSG_NOSIGNAL)
        self._thread.join(5)

    def _serve(self) -> None:
        serving = True
        while serving:
            due = self._due
            ready = self._selector.select(HOLD_SECONDS if due is None else max(0, due - time.monotonic()))
            with self._lock:
                for key, _ in ready:
                    if key.data is None:
                        serving = False
                    else:
                        self._send(key.data, b"")
                        self._receive(key.data)
                if self._due is not None and time.monotonic() >= self._due:
                    self._pass_on()
                serving &= self._parent is None or self._parent in self._links
        with self._lock:
            while self._links:
                self._links.popitem()[1].close()
        self._selector.close()
        self._stopped.close()
        self._deliver(None)

    def _receive(self, peer: int) -> None:
        try:
            while message := self._links[peer].receive(0):
                self._count(peer, message)
                if peer == self._parent:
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

    def _collect(self, entries: Entries) -> None:
        if sum([self._batch.add(rank, entry) for rank, entry in entries]):
            self._pass_on()
        elif entries and self._due is None:
            self._due = time.monotonic() + HOLD_SECONDS

    def _pass_on(self) -> None:
        message, self._due = self._batch.take(), None
        if self._parent is None:
            self._send_down(message)
        else:
            self._count(self._parent, message)
            self._send(self._parent, wire.frame(message))

    def _count(self, peer: int, message: bytes) -> None:
        self.messages[peer] += 1
        self.bytes[peer] += len(message)

    def _send_down(self, message: bytes) -> None:
        framed = wire.frame(message)
        self._batch.blocked.clear()
        for child in self._below:
            self._count(child, message)
            self._send(child, framed)
        self._deliver(marshal.loads(message))  # last, since this rank may close the hub on reading it

    def _send(self, peer: int, data: bytes) -> None:
        unsent = self._unsent[peer]
        if (data or unsent) and (link := self._links.get(peer)):
            waited = bool(unsent)
            unsent += data
            with contextlib.suppress(OSError):  # full, or closed, which reading will show
                del unsent[: link.socket.send(unsent, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)]
            if waited != bool(unsent):
                self._selector.modify(
                    link.fileno(), selectors.EVENT_READ | selectors.EVENT_WRITE * bool(unsent), peer
                )


class SocketLog:
    """One rank's end. `wait` raises PeerError(rank) when the rank that brought it the log has gone."""

    def __init__(self, rank: int, branch: Branch) -> None:
        self._rank, self._source = rank, branch.parent or 0
        self._entries: deque[tuple[int, bytes]] = deque()
        self._position = self._received = 0
        self._receiving = self._ended = False
        self._news = threading.Condition()
        self._wakeup = threading.Event()
        self.hub = None
        if branch.below or branch.parent is None:
            self.hub = Hub(rank, branch, self._take)
        else:
            self._link = branch.links[branch.parent]

    def append(self, entry: bytes) -> bool:
        if self.hub:
            self.hub.add(self._rank, entry)
        else:
            with contextlib.suppress(OSError):  # `wait` reports it, after what has arrived is read
                self._link.send(marshal.dumps([(self._rank, entry)]))
        return True

    def agree(self, entry: bytes, head: int, members: int, patience: float) -> dict[int, bytes] | int:
        self.append(entry)
        start, notes = entry[:head], dict[int, bytes]()
        with contextlib.suppress(PeerError):  # `wait` will raise it again
            while len(notes) < members:
                if len(self._entries) == len(notes) and not self.wait(self._position + len(notes), patience):
                    break
                rank, other = self._entries[len(notes)]
                if rank in notes or not other.startswith(start):
                    break
                notes[rank] = other[head:]
        if len(notes) < members:
            return 1
        for _ in notes:
            self.read()
        return notes

    def read(self) -> tuple[int, bytes] | None:
        if not self._entries:
            return None
        self._position += 1
        return self._entries.popleft()

    def position(self) -> int:
        return self._position

    def wait(self, position: int, limit: float, spin: bool = False) -> bool:
        def settled() -> bool:
            return self._received > position or self._ended or not (self.hub or self._receiving)

        with self._news:  # the hub or one thread receives, and the others wait for its news
            if not self._news.wait_for(settled, limit):
                return False
            if self._received > position:
                return True
            if self._ended:
                raise PeerError(self._source)
            self._receiving = True
        entries: Entries | None = []
        try:
            if message := self._link.receive(limit):
                entries = marshal.loads(message)
        except OSError:
            entries = None
            raise PeerError(self._source) from None
        finally:
            self._take(entries)
        return bool(entries)

    def _take(self, entries: Entries | None) -> None:
        with self._news:
            self._entries += entries or ()
            self._received += len(entries or ())
            self._receiving, self._ended = False, self._ended or entries is None
            self._news.notify_all()

    def wake(self, rank: int) -> None:
        if rank == self._rank:
            self._wakeup.set()

    def await_wakeup(self, limit: float) -> bool:
        woken = self._wakeup.wait(limit)
        self._wakeup.clear()
        return woken

    def leave(self) -> None:
        (self.hub or self._link).close()
