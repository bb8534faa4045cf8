"""Posts calls to the job's log, feeds the log to the matcher, and runs the calls that match.

A thread that waits for a call also makes progress. A progress thread does so for asynchronous calls.
"""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

from rondel.errors import DeadlockError, HorovodInternalError, MismatchError, PeerError
from rondel.runtime import events, reports
from rondel.runtime.call import Call, Notes
from rondel.runtime.events import Key, Spec
from rondel.runtime.matcher import Matcher, Outcome, Verdict
from rondel.runtime.timeline import Timeline
from rondel.text.messages import say
from rondel.text.tables import who
from rondel.transport import streams
from rondel.transport.routes import NATIVE

if NATIVE:
    from rondel import _core

PATIENCE = 0.003  # seconds before a rank logs that it is blocked, which is how deadlocks are found
DEADLOCK_WARNING_SECONDS = 3.0  # for a deadlock that another thread could still resolve
DAEMON_THREAD_SECONDS = 10.0  # how long a daemon thread that has never made a call gets to resolve one
_P2P_PATIENCE = 0.0002  # before a send or recv wakes its peer, which may have deferred the other half
_TICK = 0.1
_AGREED = 2  # Log::Agreement; 1 if the entry was only appended, and 0 if not even that


class Log(Protocol):
    """See csrc/log.h."""

    def append(self, entry: bytes, /) -> bool: ...
    def read(self) -> tuple[int, bytes] | None: ...
    def position(self) -> int: ...
    def wait(self, position: int, limit: float, spin: bool, /) -> bool: ...
    def agree(self, entry: bytes, head: int, members: int, patience: float, /) -> dict[int, bytes] | int: ...
    def wake(self, rank: int, /) -> None: ...
    def await_wakeup(self, limit: float, /) -> bool: ...
    def leave(self) -> None: ...


def _not_cached(*_: object) -> bool:
    return False


class Engine:
    def __init__(self, rank: int, hosts: Sequence[str], log: Log, blame: Callable[[int, str], None]) -> None:
        """`blame(rank, text)` is told of each rank, this one too, that ends the job's communication."""
        self.rank, self.hosts, self.log, self._blame = rank, hosts, log, blame
        self.matcher = Matcher(range(len(hosts)))
        self.stand_in: Callable[[Key, Spec, Notes], None] = lambda key, spec, notes: None
        # Given a rank whose connection has closed and a description of that, finds the root cause.
        self.inquire: Callable[[int, str], tuple[int, str]] = lambda rank, text: (rank, text)
        self.timeouts: dict[str, float] = {}  # seconds, by the name of a torch.distributed group
        self.timeline: Timeline | None = None
        self.failure: HorovodInternalError | None = None
        self.saw_subgroup = False
        # `lock` guards the log, the matcher and the queues. While `idle`, no call is pending on any rank,
        # and a blocking call may take the fast path, which skips the matcher.
        self.lock = threading.RLock()
        self.idle = True
        self.fast_path = _core.FastPath(self) if NATIVE else None  # see csrc/fast_path.h
        self.run_cached: Callable[..., bool] = self.fast_path.run_cached if self.fast_path else _not_cached
        self._running = threading.RLock()  # held while running matched calls, which must happen in order
        self._pending: set[Call] = set()
        self._waiting: dict[int, Call] = {}  # by the thread that is blocked in it
        self._performing: Call | None = None
        self._deferred: Call | None = None
        self._names: set[Key] = set()
        self._unread: deque[Call] = deque()  # posted, and not yet read back from the log
        self._ready: deque[Verdict] = deque()
        self._serial = 0
        self._callers: set[int] = set()
        self._closed = self._raised = False
        self._peer_errors: deque[BaseException] = deque(maxlen=256)
        self._progress = threading.Thread(target=self._make_progress, name="rondel-progress", daemon=True)
        self._progress.start()

    @property
    def current(self) -> Call | None:
        """The call that is on the fast path, or is moving its data."""
        return self._performing or (path.current if (path := self.fast_path) else None)

    def run(self, call: Call) -> Any:
        """Make a call and wait for its result."""
        head, entry = self._encode(call)
        agreement = self.fast_path.run(call, head, entry) if self.fast_path else 0
        if agreement == _AGREED:
            return call.result
        if not agreement:
            with self.lock:
                self._post(call, entry)
        return self.wait(call)

    def submit(self, call: Call) -> Call:
        """Make a call and return at once."""
        with self.lock:
            self._post(call, self._encode(call)[1])
        self.log.wake(self.rank)
        return call

    def defer(self, call: Call) -> Call:
        """`submit` for a send or recv in shared memory, which takes the fast path if it is waited for next.

        torch makes a blocking send or recv as an asynchronous one and a wait. Waking the progress thread
        for that would cost as much as moving 256 KiB. Any other call starts it, and so does its peer.
        """
        with self.lock:
            if self.idle:
                call.line, self._deferred, self.idle = reports.user_line(), call, False
                return call
        return self.submit(call)

    def start_deferred(self) -> None:
        if not self._deferred:
            return
        with self.lock:
            if call := self._deferred:
                self._deferred = None
                try:
                    self.submit(call)
                except HorovodInternalError as error:
                    call.error, call.done = error, True

    def attempt(self, call: Call, head: int, entry: bytes) -> int:
        """For the fast path: agree on a call that is not cached, and move its data."""
        self.saw_subgroup |= bool(call.key[0])
        patience = _P2P_PATIENCE if call.spec[0] == events.P2P else PATIENCE
        notes = self.log.agree(entry, head, len(call.key[0] or self.hosts), patience)
        if isinstance(notes, int):
            return notes
        call.result = call.perform({rank: events.decode_note(note) for rank, note in notes.items()})
        return _AGREED

    def adopt(self, call: Call) -> None:
        """Track a call whose entry is in the log. The lock has been held since before it was appended."""
        self._serial += 1
        call.serial, call.posted, call.line = self._serial, time.monotonic(), call.line or reports.user_line()
        self._callers.add(threading.get_native_id())  # Python soon reuses its own ids
        self._unread.append(call)
        self._pending.add(call)
        if call.key[2] is not None:
            self._names.add(call.key)
        self.idle = False
        if call.spec[0] == events.P2P:
            for peer in self.matcher.members(call.key):
                if peer != self.rank:
                    self.log.wake(peer)

    def cancel(self, call: Call) -> None:
        """Drop a call on this rank, unless all members have made it by now. It must still be waited for."""
        with self.lock:
            self._append(events.encode(events.CANCEL, call.key, note=self._serial - call.serial))

    def wait(self, call: Call) -> Any:
        with self.lock:
            if deferred := self._deferred is call:
                self._deferred = None
                self._update_idle()
        if deferred:
            call.result, call.done = self.run(call), True
            return call.result
        call.thread = thread = threading.get_ident()
        self._waiting[thread] = call
        try:
            self._block(call)
        except BaseException:
            if not self.failure and not call.done:  # interrupted; the progress thread takes over
                with self.lock:
                    self._append(events.encode(events.RESUME))
            raise
        finally:
            self._waiting.pop(thread, None)
            if self._pending:
                self.log.wake(self.rank)
        if call.error:
            raise call.error
        return call.result

    def until(self, call: Call, condition: Callable[[], bool]) -> None:
        """Make progress until `condition` holds. Reports show the thread as being in `call`."""
        self._waiting[thread := threading.get_ident()] = call
        try:
            position = self._advance()
            while not condition():
                if not self._await_entry(position or 0, _TICK, False):
                    self.tick()
                position = self._advance()
        finally:
            self._waiting.pop(thread, None)

    def calls(self) -> list[Call]:
        """The calls that have been made and have not finished. Any thread may ask, without the lock."""
        calls = [self.current, *self._waiting.copy().values(), *self._pending.copy()]
        return [call for call in dict.fromkeys(calls) if call and not call.done]

    def blocked(self) -> bool:
        """Whether a thread of the script is inside a call."""
        return bool(self._waiting or (self.current and not self._pending))

    def has_raised(self) -> bool:
        """Whether the script has been given a PeerError."""
        return self._raised or any(error.__traceback__ for error in list(self._peer_errors))

    def tick(self, awaited: int | None = None) -> None:
        """Every wait calls this ten times a second, with the rank that it waits for if that is known."""
        if self.failure:
            self._raised |= threading.current_thread() is not self._progress
            raise type(self.failure)(*self.failure.args)
        if call := self.current:
            call.awaited = call.awaited if awaited is None else awaited
            if not self._pending and threading.current_thread() is not self._progress:
                call.thread = threading.get_ident()
        if awaited is not None and self.lock.acquire(blocking=False):
            try:
                self._read()  # that rank may be blocked on a full log until this one reads on
            finally:
                self.lock.release()

    def fail(self, rank: int, text: str) -> None:
        """End all calls, now and later, because of what `text` says of `rank`. Any thread may call this."""
        if not self.failure:
            self.failure = PeerError(f"{who([rank], self.hosts)} {text}")
            self.idle = False
            self._blame(rank, text)
            self.log.wake(self.rank)

    def abandon(self, error: BaseException) -> NoReturn:
        """`error` has cut a collective short, so the ranks are out of step for good."""
        if isinstance(error, MismatchError):  # raised on every member, before any data has moved
            raise error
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
                self.start_deferred()
                self._append(events.encode(events.LEAVE, note=why))
            self.await_leavers([self.rank])

    def await_leavers(self, ranks: Sequence[int]) -> None:
        call = Call((None, "shutdown", None), ("shutdown", {}, ()), None, dict)
        self.until(call, lambda: self.matcher.left.keys() >= set(ranks))
        self._advance()

    def close(self) -> None:
        self.failure = HorovodInternalError("rondel has been shut down. Call init() first.")
        # The garbage collector cannot see the cycle through the native object.
        self.idle, self._closed, self.fast_path, self.run_cached = False, True, None, _not_cached
        self.log.wake(self.rank)
        self._progress.join(5)
        self.log.leave()

    def disown(self) -> None:
        """Refuse all calls: this process is a forked child of the rank."""
        self.failure = HorovodInternalError(
            "a forked process, such as a loader worker, cannot make collective calls."
        )
        self.lock, self.idle, self.fast_path, self.run_cached = threading.RLock(), False, None, _not_cached

    def _encode(self, call: Call) -> tuple[int, bytes]:
        """Runs on the calling thread. Returns the length of the entry's head, and the entry."""
        if (tensors := call.spec[2]) and tensors[0][1] == "cuda":
            call.perform = streams.ordered(call.perform, self.tick)
        kind = events.OFFER if call.optional else events.RECV_ANY if call.any_source else events.POST
        head = events.encode_head(kind, call.key, call.spec)
        entry = head + events.encode_note(call.note)
        if len(entry) > events.MAX_ENTRY:
            raise ValueError(
                f"one {call.spec[0]} can take about 20,000 tensors. Split it into several calls."
            )
        return len(head), entry

    def _post(self, call: Call, entry: bytes) -> None:
        if call.key in self._names:
            raise ValueError(
                f"{reports.title(call.key, call.spec)} is still pending on this rank. "
                "Wait for it first, or use another name."
            )
        self.start_deferred()
        self._pending.add(call)  # already, so that a report shows it while the log is full
        try:
            self._append(entry)
        except BaseException:
            self._pending.remove(call)
            raise
        self.adopt(call)

    def _append(self, entry: bytes) -> None:
        self.tick()
        while not self.log.append(entry):  # full: some rank, maybe this one, has to read on
            self._read()
            self.tick()
            time.sleep(0.0002)

    def _block(self, call: Call) -> None:
        """Make progress until `call` is done, and keep the other ranks told that this one is blocked."""
        logged, began, cycle_began, warned = None, time.monotonic(), math.inf, False
        while (position := self._advance(call)) is not None:
            if not self._await_entry(position, _TICK if logged else PATIENCE, not logged):
                self.tick()
            elif not logged and time.monotonic() < began + PATIENCE:
                continue
            now = time.monotonic()
            if now - call.posted > call.limit:
                call.limit = math.inf
                self.cancel(call)
            with self.lock:
                state = self._serial - call.serial, self._only_caller(now - began), reports.user_line()
                if state != logged and not call.done:
                    self._append(events.encode(events.WAIT, call.key, note=(logged := state)))
                cycle = self.matcher.cycle()
            cycle_began = min(cycle_began, now) if min(cycle, default=None) == self.rank else math.inf
            if now - cycle_began > DEADLOCK_WARNING_SECONDS and not warned:
                warned = True
                say(reports.possible_deadlock(cycle, self.hosts))

    def _only_caller(self, waited: float) -> bool:
        """Whether no other thread can be expected to make the call that the other ranks wait for."""
        for thread in threading.enumerate():
            if thread in (threading.current_thread(), self._progress) or not thread.is_alive():
                continue
            if not thread.daemon or thread.native_id in self._callers:
                return False
            if waited < DAEMON_THREAD_SECONDS and not thread.name.startswith("rondel-"):
                return False
        return True

    def _await_entry(self, position: int, limit: float, spin: bool) -> bool:
        try:
            return self.log.wait(position, limit, spin)
        except PeerError as lost:  # the rank that relayed the log to this one has gone
            with self.lock:
                needed = [self.matcher.leaver(call.key) for call in self._pending]
                rank = next((rank for rank in [*needed, 0] if rank in self.matcher.left), None)
            self.fail(*self._cause(lost.args[0] if rank is None else rank))
            return False

    def _cause(self, rank: int) -> tuple[int, str]:
        why = self.matcher.left.get(rank, "has died.")
        return (rank, why) if why.startswith("has left") else self.inquire(rank, why)

    def _read(self, until: Call | None = None) -> None:
        # Stopping at the caller's own verdict leaves the others' next calls unread, and so the engine idle.
        while item := self.log.read():
            rank, event = item[0], events.decode(item[1])
            own = rank == self.rank and event.kind in events.CALLS
            verdicts = self.matcher.feed(rank, event, self._unread.popleft() if own else None)
            self._ready += verdicts
            self.idle = False
            if event.key and event.key[0]:
                self.saw_subgroup = True
            if until and any(r.token is until for verdict in verdicts for r in verdict.requests.values()):
                break

    def _update_idle(self) -> None:
        busy = self._pending or self._deferred or self._ready or self.matcher.open
        self.idle = not (busy or self.failure or self.timeline)

    def _advance(self, call: Call | None = None) -> int | None:
        """Do all that can be done now. Returns the log position to wait at, or None once `call` is done."""
        with self._running:
            try:
                while True:
                    with self.lock:
                        self.start_deferred()
                        if not self._ready and not (call and call.done):
                            self._read(call)
                        if not self._ready:
                            self._update_idle()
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
            self._raise_mismatch(own.token, verdict)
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
        started, error, self._performing = time.monotonic(), None, call
        try:
            call.result = call.perform(notes)
        except MismatchError as refusal:
            error = refusal
        finally:
            self._performing = None
        if timeline := self.timeline:
            timeline.record(call.spec[0], call.key[2], call.posted, started, time.monotonic())
        self._finish(call, error)

    def _raise_mismatch(self, call: Call, verdict: Verdict) -> None:
        # Entries carry no source line, which costs time to find. So the ranks exchange theirs only now.
        def conclude(lines: Call) -> None:
            text = reports.mismatch(verdict.requests, lines.result or {}, self.hosts)
            self._finish(call, MismatchError(text))

        key = verdict.requests[self.rank].key[0], "lines", None
        self.submit(Call(key, ("lines", {}, ()), call.line, dict, on_done=conclude))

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

    def _make_progress(self) -> None:
        with contextlib.suppress(HorovodInternalError):
            while not self._closed:
                woken = self.log.await_wakeup(1)
                if woken or not self.idle or self.log.wait(self.log.position(), 0, False):
                    position = self._advance()
                    while self._pending:
                        if not self._await_entry(position or 0, _TICK, False):
                            self.tick()
                        position = self._advance()
                self.tick()
        for call in list(self._pending):
            self._finish(call, PeerError(str(self.failure)))
