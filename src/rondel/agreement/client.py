"""What the engine asks of agreement, and a rank's end of it in a job whose monitors decide."""

import contextlib
import marshal
import math
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from rondel.agreement import decisions, notes
from rondel.agreement.decisions import Decision
from rondel.agreement.matcher import RUN
from rondel.agreement.notes import Notes
from rondel.errors import PeerError
from rondel.net import wire

PATIENCE = 0.003  # seconds after which a blocked rank says so, where that is cheap or is needed soon
LONG_PATIENCE = 0.2  # otherwise. Ranks that arrive within this time of each other cost no extra message.
_HURRY_SECONDS = 60
APPENDED = 1  # as Log::kAppended


def scaled(patience: float, members: int) -> float:
    """How long to stay on the fast path. More members take longer to arrive, and leaving it costs CPU."""
    return patience * min(members, 64) / 2


class Log(Protocol):
    """Carries entries, and lets threads wait. See csrc/log.h."""

    def append(self, entry: bytes, /) -> bool: ...
    def position(self) -> int: ...
    def wait(self, position: int, limit: float, spin: bool, /) -> bool: ...
    def wake(self, rank: int, /) -> None: ...
    def await_wakeup(self, limit: float, /) -> bool: ...
    def leave(self) -> None: ...


class Agreement(Protocol):
    """Calls are numbered from 1. One thread at a time may use it."""

    @property
    def log(self) -> Log: ...

    def count(self) -> int:
        """Number the call whose entry was appended last."""

    def attempt(self, entry: bytes, head: int, members: Sequence[int], patience: float) -> Notes | int:
        """Append an entry. Returns the notes if the call is agreed at once, and otherwise whether it is
        appended, and must be counted."""

    def read(self, until: int = 0) -> list[Decision]:
        """The decisions so far, or up to that on the call with this number."""

    def busy(self, members: Sequence[int]) -> bool:
        """Whether an open call of one of these ranks keeps their next one off the fast path."""

    def patience(self) -> float: ...

    def cycle(self) -> str:
        """The text of a deadlock that another thread may yet end, if this rank is the one to warn of it."""


class MonitorClient:
    """Both the Agreement and its Log. Once the monitor has gone, `wait` raises PeerError(rank, why)."""

    def __init__(self, rank: int, channel: wire.Channel, tick: Callable[[], object]) -> None:
        """`tick` is called while the channel is full, and raises to end that wait."""
        self._rank, self.channel, self.log, self._tick = rank, channel, self, tick
        self._guest = channel.socket.family != socket.AF_UNIX  # of the first host's relay
        self._loss = (0, "has died.") if self._guest else (rank, "has lost its host's monitor process.")
        self._decisions: deque[Decision] = deque()
        self._calls = self._position = self._received = 0
        self._receiving = self._ended = False
        self.lingers = False  # it keeps its channel after leaving, for `await_end`
        self._poll = select.poll()
        self._poll.register(channel.fileno(), select.POLLIN)
        self._lock = threading.Lock()
        self._news, self._listeners = threading.Condition(self._lock), 0
        self._wakeup = threading.Event()
        self._hurry_until, self._cycle = -math.inf, ""

    def count(self) -> int:
        self._calls += 1
        return self._calls

    def attempt(self, entry: bytes, head: int, members: Sequence[int], patience: float) -> Notes | int:
        self.append(entry)
        patience, agreed = scaled(patience, len(members)), (RUN, self._calls + 1)
        try:
            if not self.wait(self._position, patience) or self._decisions[0][:2] != agreed:
                return APPENDED
        except PeerError:  # `wait` will raise it again
            return APPENDED
        self._calls += 1
        self._position += 1
        return notes.unpack(self._decisions.popleft()[2], members)

    def read(self, until: int = 0) -> list[Decision]:
        found = []
        while self._decisions:
            verb, _, detail = decision = self._decisions.popleft()
            self._position += 1
            if verb == decisions.HURRY:
                self._hurry_until = time.monotonic() + _HURRY_SECONDS
            elif verb == decisions.FIRST_LEFT:
                self._loss = (0, detail) if self._guest else self._loss
            elif verb == decisions.CYCLE:
                self._cycle = detail
            elif verb != decisions.PULSE:  # that only moves the position
                found.append(decision)
        return found

    def busy(self, members: Sequence[int]) -> bool:
        return False

    def patience(self) -> float:
        return PATIENCE if time.monotonic() < self._hurry_until else LONG_PATIENCE

    def cycle(self) -> str:
        return self._cycle

    def append(self, entry: bytes) -> bool:
        data = wire.frame(entry)
        while data:
            try:
                data = data[self.channel.socket.send(data, wire.AT_ONCE) :]
            except BlockingIOError:
                self._tick()
                wire.ready(self.channel.fileno(), select.POLLOUT, 0.1)
            except OSError:  # `wait` reports it, after what has arrived is read
                break
        return True

    def position(self) -> int:
        return self._position

    def wait(self, position: int, limit: float, spin: bool = False) -> bool:
        with self._lock:  # one thread receives, and the others wait for its news
            if self._receiving and self._received <= position:
                self._listeners += 1
                try:
                    self._news.wait_for(lambda: self._received > position or not self._receiving, limit)
                finally:
                    self._listeners -= 1
            if self._received > position or self._receiving:
                return self._received > position
            if self._ended:
                raise PeerError(*self._loss)
            self._receiving = True
        messages = []
        try:
            if self._poll.poll(limit * 1000):
                messages = self.channel.receive_ready()
        except OSError:
            self._ended = True
            raise PeerError(*self._loss) from None
        finally:
            with self._lock:
                self._decisions += map(marshal.loads, messages)
                self._received += len(messages)
                self._receiving = False
                if self._listeners:
                    self._news.notify_all()
        return bool(messages)

    def wake(self, rank: int) -> None:
        if rank == self._rank:
            self._wakeup.set()

    def await_wakeup(self, limit: float) -> bool:
        woken = self._wakeup.wait(limit)
        self._wakeup.clear()
        return woken

    def leave(self) -> None:
        if not self.lingers:
            self.channel.close()

    def await_end(self) -> None:
        """In rank 0, after leaving: wait until no rank needs its host's monitor, or the job has failed."""
        with contextlib.closing(self.channel), contextlib.suppress(OSError):
            while True:
                self.channel.receive()
