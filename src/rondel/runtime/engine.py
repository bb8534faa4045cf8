"""Posts calls to the log, reads it, and runs what the matcher releases.

Any thread that waits also drives. A background thread drives while calls are pending, and sleeps otherwise.
"""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from rondel.errors import DeadlockError, HorovodInternalError, MismatchError, PeerError
from rondel.runtime import events, reports
from rondel.runtime.events import Key, Spec
from rondel.runtime.matcher import Matcher, Outcome, Verdict
from rondel.runtime.timeline import Timeline
from rondel.text.tables import who

Notes = dict[int, Any]  # by rank, in the order of arrival; a rank that has joined has none

PATIENCE = 0.003  # seconds before a rank tells the others that it waits
_TICK = 0.1


class Log(Protocol):
    """See csrc/log.h."""

    def append(self, entry: bytes, /) -> bool: ...
    def read(self) -> tuple[int, bytes] | None: ...
    def position(self) -> int: ...
    def wait(self, position: int, limit: float, spin: bool, /) -> bool: ...
    def meet(self, entry: bytes, head: int, members: int, patience: float, /) -> dict[int, bytes] | int: ...
    def summon(self, rank: int, /) -> None: ...
    def await_summons(self, limit: float, /) -> bool: ...
    def leave(self) -> None: ...


@dataclass(slots=True, eq=False)
class Call:
    """One rank's part in a collective.

    `perform` moves the data once all agree, and returns the result. It may raise MismatchError if it does so
    on every member; any other exception ends the job's communication. A dropped call's result is None.
    """

    key: Key
    spec: Spec
    note: Any
    perform: Callable[[Notes], Any]
    optional: bool = False
    limit: float = math.inf  # seconds after which a waiting rank cancels it
    on_done: "Callable[[Call], None] | None" = None
    done: bool = False
    result: Any = None
    error: BaseException | None = None
    line: str = ""
    serial: int = 0
    posted: float = 0


class Engine:
    def __init__(self, rank: int, hosts: Sequence[str], log: Log, blame: Callable[[int, str], None]) -> None:
        """`blame(rank, text)` is told of each rank, this one too, that ends the job's communication."""
        self.rank, self.hosts, self.log, self._blame = rank, hosts, log, blame
        self.matcher = Matcher(len(hosts))
        self.stand_in: Callable[[Key, Spec, Notes], None] = lambda key, spec, notes: None
        # Given a rank whose connection has closed, and words for that: the rank and the words to blame.
        self.inquire: Callable[[int, str], tuple[int, str]] = lambda rank, text: (rank, text)
        self.waiters: list[None] = []  # an item for each thread in `wait` or `until`
        self.timeline: Timeline | None = None
        self.failure: HorovodInternalError | None = None
        self.saw_subgroup = False
        # `lock` guards the log, the matcher and the queues. While `quiet`, nothing is pending on any rank,
        # and whoever holds the lock may meet the others and move data without the matcher.
        self.lock = threading.RLock()
        self.quiet = True
        self._turn = threading.RLock()  # held while running what is ready, which must happen in order
        self._pending: set[Call] = set()
        self._names: set[Key] = set()
        self.unread: deque[Call] = deque()
        self._ready: deque[Verdict] = deque()
        self._serial = 0
        self._callers: set[int] = set()
        self._closed = self._raised = False
        self._peer_errors: deque[BaseException] = deque(maxlen=256)
        self._background = threading.Thread(target=self._drive, name="rondel-progress", daemon=True)
        self._background.start()

    def run(self, call: Call) -> Any:
        """Make a call and wait for its result."""
        head, entry = _prepare(call, self)
        with self.lock:
            met: dict[int, bytes] | int = 0
            if self.quiet:
                self.saw_subgroup |= bool(call.key[0])
                try:
                    met = self.log.meet(entry, head, len(call.key[0] or self.hosts), PATIENCE)
                    if not isinstance(met, int):
                        return call.perform({rank: events.decode_note(note) for rank, note in met.items()})
                except MismatchError:
                    raise
                except BaseException as error:
                    self.abandon(error)
            if met:
                self.adopt(call)
            else:
                self._post(call, entry)
        return self.wait(call)

    def submit(self, call: Call) -> Call:
        """Make a call and return at once."""
        with self.lock:
            self._post(call, _prepare(call, self)[1])
        self.log.summon(self.rank)
        return call

    def adopt(self, call: Call) -> None:
        """Take on a call whose entry is in the log. Hold the lock from before it was appended."""
        self._serial += 1
        call.serial, call.posted, call.line = self._serial, time.monotonic(), call.line or reports.user_line()
        self._callers.add(threading.get_native_id())  # Python soon reuses its own ids
        self.unread.append(call)
        self._pending.add(call)
        if call.key[2] is not None:
            self._names.add(call.key)
        self.quiet = False

    def cancel(self, call: Call) -> None:
        """Drop a call on this rank, unless all members have made it by now. It must still be waited for."""
        with self.lock:
            self._append(events.encode(events.CANCEL, call.key, note=self._serial - call.serial))

    def wait(self, call: Call) -> Any:
        told = None
        self.waiters.append(None)
        try:
            patient_until = time.monotonic() + PATIENCE
            while (position := self._advance(call)) is not None:
                if self._await_entry(position, PATIENCE if told is None else _TICK, told is None):
                    if told is None and time.monotonic() < patient_until:
                        continue
                else:
                    self.tick()
                if time.monotonic() - call.posted > call.limit:
                    call.limit = math.inf
                    self.cancel(call)
                with self.lock:
                    state = (self._serial - call.serial, self._alone(), reports.user_line())
                    if state != told and not call.done:
                        self._append(events.encode(events.WAIT, call.key, note=(told := state)))
        except BaseException:
            if not self.failure and not call.done:  # interrupted; the call goes on in the background
                with self.lock:
                    self._append(events.encode(events.RESUME))
            raise
        finally:
            self.waiters.pop()
            if self._pending:
                self.log.summon(self.rank)
        if call.error:
            raise call.error
        return call.result

    def until(self, found: Callable[[Matcher], Any]) -> Any:
        """Drive until `found` returns something true, and return that."""
        self.waiters.append(None)
        try:
            while True:
                position = self._advance()
                with self.lock:
                    if result := found(self.matcher):
                        return result
                if not self._await_entry(position or 0, _TICK, False):
                    self.tick()
        finally:
            self.waiters.pop()

    def pending(self) -> list[Call]:
        return list(self._pending)

    def has_raised(self) -> bool:
        """Whether the script has been given a PeerError."""
        return self._raised or any(error.__traceback__ for error in list(self._peer_errors))

    def tick(self, awaited: int | None = None) -> None:
        """Every wait calls this ten times a second."""
        if self.failure:
            self._raised |= threading.current_thread() is not self._background
            raise type(self.failure)(*self.failure.args)
        if awaited is not None and self.lock.acquire(blocking=False):
            try:
                self._read()  # that rank may be held up by a full log, until this one reads on
            finally:
                self.lock.release()

    def fail(self, rank: int, text: str) -> None:
        """End all calls, now and later, because of what `text` says of `rank`. Any thread may call this."""
        if not self.failure:
            self.failure = PeerError(f"{who([rank], self.hosts)} {text}")
            self.quiet = False
            self._blame(rank, text)
            self.log.summon(self.rank)

    def abandon(self, error: BaseException) -> NoReturn:
        """`error` has cut a collective short, and the ranks are out of step for good."""
        if not isinstance(error, Exception):
            self.fail(self.rank, f"was interrupted by {type(error).__name__} inside a collective.")
            raise error
        cause = self.rank, f"failed inside a collective: {type(error).__name__}: {error}"
        if isinstance(error, OSError | RuntimeError) and not self.failure:  # a peer may have died
            cause = self.inquire(*cause)
        self.fail(*cause)
        raise PeerError(str(self.failure)) from None if isinstance(error, PeerError) else error

    def leave(self, why: str) -> None:
        """Tell the others, and finish the calls that they already count on."""
        with contextlib.suppress(HorovodInternalError):
            with self.lock:
                self._append(events.encode(events.LEAVE, note=why))
            self.until(lambda matcher: self.rank in matcher.left)
            self._advance()

    def close(self) -> None:
        self.failure = HorovodInternalError("rondel has been shut down. Call init() first.")
        self.quiet, self._closed = False, True
        self.log.summon(self.rank)
        self._background.join(5)
        self.log.leave()

    def disown(self) -> None:
        """Refuse all calls: this process is a forked child of the rank."""
        self.failure = HorovodInternalError(
            "a forked process, such as a loader worker, cannot make collective calls."
        )
        self.lock, self.quiet = threading.RLock(), False

    def _alone(self) -> bool:
        """Whether no other thread may yet make the call that the others wait for."""
        me = threading.current_thread()
        return not any(
            not thread.daemon or thread.native_id in self._callers
            for thread in threading.enumerate()
            if thread not in (me, self._background) and thread.is_alive()
        )

    def _post(self, call: Call, entry: bytes) -> None:
        if call.key in self._names:
            raise ValueError(
                f"{reports.title(call.key, call.spec)} is still pending on this rank. "
                "Wait for it first, or use another name."
            )
        self._append(entry)
        self.adopt(call)

    def _append(self, entry: bytes) -> None:
        self.tick()
        while not self.log.append(entry):  # full: some rank, maybe this one, has to read on
            self._read()
            self.tick()
            time.sleep(0.0002)

    def _await_entry(self, position: int, limit: float, spin: bool) -> bool:
        try:
            return self.log.wait(position, limit, spin)
        except PeerError as lost:  # the log reached this rank through one that has gone
            with self.lock:
                needed = [self.matcher.leaver(call.key) for call in self._pending]
                rank = next((rank for rank in [*needed, 0] if rank in self.matcher.left), None)
            self.fail(*self._cause(lost.args[0] if rank is None else rank))
            return False

    def _cause(self, rank: int) -> tuple[int, str]:
        why = self.matcher.left.get(rank, "has died.")
        return (rank, why) if why.startswith("has left") else self.inquire(rank, why)

    def _read(self, until: Call | None = None) -> None:
        # Stopping at the caller's own verdict leaves the others' next calls unread, and so the engine quiet.
        while item := self.log.read():
            rank, event = item[0], events.decode(item[1])
            own = rank == self.rank and event.kind in (events.POST, events.OFFER)
            verdicts = self.matcher.feed(rank, event, self.unread.popleft() if own else None)
            self._ready += verdicts
            self.quiet = False
            if event.key and event.key[0]:
                self.saw_subgroup = True
            if until and any(r.token is until for verdict in verdicts for r in verdict.requests.values()):
                break

    def _advance(self, call: Call | None = None) -> int | None:
        """Do all that can be done now. Returns the log position to wait at, or None once `call` is done."""
        with self._turn:
            try:
                while True:
                    with self.lock:
                        if not self._ready and not (call and call.done):
                            self._read(call)
                        if not self._ready:
                            self.quiet = not (
                                self._pending or self.matcher.open or self.failure or self.timeline
                            )
                            return None if call and call.done else self.log.position()
                    self._carry_out(self._ready.popleft())
            except BaseException as error:
                self.abandon(error)

    def _carry_out(self, verdict: Verdict) -> None:
        outcome, requests = verdict
        own = requests.get(self.rank)
        if outcome is Outcome.RUN:
            notes = {rank: request.note for rank, request in requests.items()}
            any_one = next(iter(requests.values()))
            if own:
                self._perform(own.token, notes)
            elif self.rank in self.matcher.members(any_one.key):
                with contextlib.suppress(MismatchError):
                    self.stand_in(any_one.key, any_one.spec, notes)
        elif not own:
            return
        elif outcome is Outcome.MISMATCH:
            self._explain(own.token, verdict)
        elif outcome is Outcome.DEADLOCK:
            self._finish(own.token, DeadlockError(reports.deadlock(requests, self.hosts)))
        elif outcome is Outcome.ORPHANED:
            rank, why = self._cause(self.matcher.leaver(own.key) or 0)
            text = f"{why}\nIt is needed for {reports.title(own.key, own.spec)} at {own.token.line}."
            if rank != self.rank:
                self._blame(rank, text)
            self._finish(own.token, PeerError(f"{who([rank], self.hosts)} {text}"))
        else:
            self._finish(own.token)

    def _perform(self, call: Call, notes: Notes) -> None:
        started, error = time.monotonic(), None
        try:
            call.result = call.perform(notes)
        except MismatchError as refusal:
            error = refusal
        if timeline := self.timeline:
            timeline.record(call.spec[0], call.key[2], call.posted, started, time.monotonic())
        self._finish(call, error)

    def _explain(self, call: Call, verdict: Verdict) -> None:
        # Entries carry no line of code, which costs time to find. So the ranks now exchange theirs.
        def conclude(lines: Call) -> None:
            self._finish(
                call, MismatchError(reports.mismatch(verdict.requests, lines.result or {}, self.hosts))
            )

        self.submit(Call((call.key[0], "lines", None), ("lines", {}, ()), call.line, dict, on_done=conclude))

    def _finish(self, call: Call, error: BaseException | None = None) -> None:
        with self.lock:
            if call not in self._pending:
                return
            self._pending.remove(call)
            self._names.discard(call.key)
            call.error, call.done = error, True
            if isinstance(error, PeerError):
                self._peer_errors.append(error)
        if call.on_done:
            call.on_done(call)

    def _drive(self) -> None:
        with contextlib.suppress(HorovodInternalError):
            while not self._closed:
                summoned = self.log.await_summons(1)
                if summoned or not self.quiet or self.log.wait(self.log.position(), 0, False):
                    position = self._advance()
                    while self._pending:
                        if not self._await_entry(position or 0, _TICK, False):
                            self.tick()
                        position = self._advance()
                self.tick()
        for call in list(self._pending):
            self._finish(call, PeerError(str(self.failure)))


def _prepare(call: Call, engine: Engine) -> tuple[int, bytes]:
    """On the calling thread. Returns the length of the head, and the entry."""
    if (tensors := call.spec[2]) and tensors[0][1] == "cuda":
        from rondel.transport import streams

        call.perform = streams.ordered(call.perform, engine.tick)
    head = events.encode_head(events.OFFER if call.optional else events.POST, call.key, call.spec)
    entry = head + events.encode_note(call.note)
    if len(entry) > events.MAX_ENTRY:
        raise ValueError(f"one {call.spec[0]} can take about 20,000 tensors. Split it into several calls.")
    return len(head), entry
