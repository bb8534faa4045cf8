"""Announces this rank's calls, and runs them in the order in which they are agreed.

A thread that waits for a call also makes progress. A progress thread does so for asynchronous calls.
pending.py carries out the verdicts.
"""

import contextlib
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from rondel.agreement import decisions, events
from rondel.agreement.client import PATIENCE, Agreement, MonitorClient
from rondel.agreement.decisions import Decision
from rondel.compat import profiler
from rondel.errors import HorovodInternalError, MismatchError, PeerError
from rondel.runtime import autograd_thread, profile
from rondel.runtime.call import Call, keep_notes
from rondel.runtime.callers import Callers
from rondel.runtime.launched import Launched
from rondel.runtime.lines import user_line
from rondel.runtime.pending import Pending
from rondel.text.messages import say
from rondel.text.tables import who
from rondel.transport import streams
from rondel.transport.routes import NATIVE

if NATIVE:
    from rondel import _core

DEADLOCK_WARNING_SECONDS = 3.0  # for a deadlock that another thread could still resolve
DAEMON_THREAD_SECONDS = 10.0  # how long a daemon thread that has never made a call gets to resolve one
_P2P_PATIENCE = 0.0002  # before a send or recv wakes its peer, which may have deferred the other half
_TICK = 0.1
_ANSWER_SECONDS = 1.0
_AGREED = 2  # Log::Agreement; 1 if the entry was only appended, and 0 if not even that


def _not_cached(*_: object) -> bool:
    return False


class Engine:
    def __init__(
        self, rank: int, hosts: Sequence[str], agreement: Agreement, blame: Callable[[int, str], None]
    ) -> None:
        """`blame(rank, text)` is told of each rank, this one too, that ends the job's communication."""
        self.rank, self.hosts, self.log, self._blame = rank, hosts, agreement.log, blame
        self._agreement, self._everyone = agreement, range(len(hosts))
        # Given a rank whose connection has closed and a description of that, finds the root cause.
        self.inquire: Callable[[int, str], tuple[int, str]] = lambda rank, text: (rank, text)
        self.timeouts: dict[str, float] = {}  # seconds, by the name of a torch.distributed group
        self.launched = Launched(self.timeouts)
        self.checked = False  # see settings.checked_cuda_calls
        self.failure: HorovodInternalError | None = None
        # `lock` guards the agreement and the queues. While `idle`, no call is pending, and a blocking
        # call may take the fast path.
        self.lock = threading.RLock()
        self.idle = True
        self.profiler_flag = profiler.FLAG  # while it is set, cached calls go through `run`
        self.fast_path = _core.FastPath(self) if NATIVE else None  # see csrc/fast_path.h
        self.run_cached: Callable[..., bool] = self.fast_path.run_cached if self.fast_path else _not_cached
        self._running = threading.RLock()  # held while running matched calls, which must happen in order
        self.pending = Pending(hosts, self.lock, self.submit, self._orphan)
        self._deferred: Call | None = None
        self._ready: deque[Decision] = deque()
        self._missing: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
        self._serial = 0
        self._closed = self._raised = False
        autograd_thread.trainer = threading.get_ident()
        self._progress = threading.Thread(target=self._make_progress, name="rondel-progress", daemon=True)
        self._callers = Callers(self._progress)
        self._progress.start()

    @property
    def current(self) -> Call | None:
        """The call that is on the fast path, or is moving its data."""
        return self.pending.performing or (path.current if (path := self.fast_path) else None)

    def run(self, call: Call) -> Any:
        """Make a call and wait for its result."""
        if not profiler.enabled():
            return self._run(call)
        with profile.call_event(call):
            return self._run(call)

    def _run(self, call: Call) -> Any:
        if (tensors := call.spec[2]) and tensors[0][1] == "cuda":
            perform = call.perform
            call.perform = streams.OnOwn(perform, self.tick) if self.checked else streams.on_callers(perform)
        head, entry = self._encode(call)
        agreement = self.fast_path.run(call, head, entry) if self.fast_path else 0
        if agreement == _AGREED:
            return call.result
        if not agreement:
            with self.lock:
                self._post(call, entry)
        return self._wait(call)

    def submit(self, call: Call) -> Call:
        """Make a call and return at once."""
        if (tensors := call.spec[2]) and tensors[0][1] == "cuda":
            ahead = call.run_ahead and not self.checked
            call.perform = own = streams.OnOwn(call.perform, None if ahead else self.tick)
            call.join = own.join if ahead else None
        if not profiler.enabled():
            return self._submit(call)
        with profile.call_event(call):
            return self._submit(call)

    def _submit(self, call: Call) -> Call:
        with self.lock:
            self._post(call, self._encode(call)[1])
        if not call.passive:
            self.log.wake(self.rank)
        return call

    def announce(self, call: Call) -> None:
        """Have the ranks check a call that this one gives to NCCL without waiting for their answer."""
        call.perform, call.on_done = call.check, self._conclude
        self._submit(call)

    def _conclude(self, call: Call) -> None:
        if isinstance(call.error, HorovodInternalError):
            self.fail_alone(call.error)

    def await_checks(self, space: str | None = None) -> None:
        """For all that were announced, or those of one group."""
        for call in sorted(self.pending.calls.copy(), key=lambda call: call.serial):
            if call.on_done == self._conclude and space in (None, call.key[1]):
                self.wait(call)

    def note_launch(self, work: Any) -> None:
        """The call that is being performed has enqueued `work` on NCCL."""
        call = self.current or Call(events.JOIN, ("a call after join", {}, ()), None, keep_notes)
        self.launched.add(self.launched.begin(call), work)

    def watch(self, call: Call, work: Any) -> Any:
        """`work` stands for a call that went to NCCL at once. See timed_engine.py."""
        return work

    def check_gpu(self) -> None:
        """Raise any failure that is known by now."""
        if (fault := self.launched.sweep()) and not self.failure:
            self.fail(*self.inquire(self.rank, fault))
        self.tick()

    def settle(self, space: str | None = None) -> None:
        """Wait until all calls that the current stream depends on are known to have worked on this rank."""
        self.await_checks(space)
        if self.launched:
            streams.finish(lambda _: self.check_gpu())
        self.tick()

    def defer(self, call: Call) -> Call:
        """`submit` for a send or recv in shared memory, which takes the fast path if it is waited for next.

        torch makes a blocking send or recv as an asynchronous one and a wait. Waking the progress thread
        for that would cost as much as moving 256 KiB. Any other call starts it, and so does its peer.
        """
        with self.lock:
            if (self.idle or self.admits(call)) and not profiler.enabled():
                call.line, call.deferred, self._deferred, self.idle = user_line(), True, call, False
                return call
        return self.submit(call)

    def hasten(self, call: Call) -> None:
        """Have a deferred or passive call go on in the background: nobody may ever wait for it."""
        self._start_deferred()
        if call.passive and not call.done:
            call.passive = False
            self.log.wake(self.rank)

    def _start_deferred(self) -> None:
        if not self._deferred:
            return
        with self.lock:
            if call := self._deferred:
                self._deferred = None
                try:
                    self.submit(call)
                except HorovodInternalError as error:
                    call.error, call.done = error, True

    def admits(self, call: Call) -> bool:
        """Whether a call may take the fast path while not `idle`: no member has another call open."""
        return not self._occupied(call.key[0] or self._everyone)

    def patience(self, call: Call) -> float:
        """For how long the fast path waits for a peer."""
        return _P2P_PATIENCE if call.deferred else PATIENCE

    def attempt(self, call: Call, head: int, entry: bytes) -> int:
        """For the fast path: agree on a call that is not cached, and move its data."""
        found = self._agreement.attempt(entry, head, call.key[0] or self._everyone, self.patience(call))
        if isinstance(found, int):
            return found
        call.result = call.perform(found)
        return _AGREED

    def adopt(self, call: Call) -> None:
        """Track a call whose entry is in the log. The lock has been held since before it was appended."""
        call.serial = self._serial = self._agreement.count()
        call.posted, call.line = time.monotonic(), call.line or user_line()
        self._callers.seen.add(threading.get_native_id())
        self.pending.add(call)
        self.idle = False
        if call.spec[0] == events.P2P and not isinstance(self.log, MonitorClient):
            for peer in call.key[0] or self._everyone:  # one may have deferred its half
                if peer != self.rank:
                    self.log.wake(peer)

    def cancel(self, call: Call) -> None:
        """Drop a call on this rank, unless all members have made it by now. It must still be waited for."""
        with self.lock:
            self._append(events.encode(events.CANCEL, note=[self._serial - call.serial]))

    def missing(self, call: Call) -> list[int]:
        """The ranks that have yet to make a call; none if that is not known in time. For one other thread."""
        if call.serial not in self.pending.undecided or not self.lock.acquire(timeout=_TICK):
            return []
        try:
            self._missing = queue.SimpleQueue()  # without a late answer to an earlier question
            self.log.append(events.encode(events.ASK, note=[self._serial - call.serial]))
        finally:
            self.lock.release()
        try:
            return self._missing.get(timeout=_ANSWER_SECONDS)
        except queue.Empty:
            return []

    def _claim(self, call: Call) -> bool:
        """Take a deferred call back, unless it has been started."""
        with self.lock:
            if self._deferred is not call:
                return False
            self._deferred = None
            self._update_idle()
            return True

    def wait(self, call: Call) -> Any:
        if not profiler.enabled():
            return self._wait(call)
        with profile.wait_event():
            return self._wait(call)

    def _wait(self, call: Call) -> Any:
        if call.deferred and self._claim(call):
            if not (call.cached and self.fast_path and self.fast_path.run_deferred(call, *call.cached)):
                call.result = self._run(call)
            call.done = True
            return call.result
        call.thread, thread = autograd_thread.caller(), threading.get_ident()
        self._callers.blocked[thread] = call
        try:
            if call.thread == thread or call.done:
                self._block(call)
            else:
                with autograd_thread.interruptible():
                    self._block(call)
        except BaseException:
            if not self.failure and not call.done:  # interrupted; the progress thread takes over
                with self.lock:
                    self._append(events.encode(events.RESUME))
            raise
        finally:
            self._stop_waiting(thread)
        if call.error:
            raise call.error
        if call.join:
            call.join()
        return call.result

    def until(self, call: Call, condition: Callable[[], bool]) -> None:
        """Make progress until `condition` holds. Reports show the thread as being in `call`."""
        self._callers.blocked[thread := threading.get_ident()] = call
        try:
            position = self._advance()
            while not condition():
                if not self._await_entry(position or 0, _TICK, False):
                    self.tick()
                position = self._advance()
        finally:
            self._stop_waiting(thread)

    def _stop_waiting(self, thread: int) -> None:
        """The progress thread rests while another thread waits, and now has to take over."""
        self._callers.blocked.pop(thread, None)
        if self.pending.calls and not all(each.passive for each in self.pending.calls.copy()):
            self.log.wake(self.rank)

    def calls(self) -> list[Call]:
        """The calls that have been made and have not finished. Any thread may ask, without the lock."""
        blocked = self._callers.blocked.copy().values()
        calls = [self.current, *blocked, *self.pending.calls.copy(), *self.launched.calls()]
        return [call for call in dict.fromkeys(calls) if call and not call.done]

    def blocked(self) -> bool:
        """Whether a thread of the script is inside a call."""
        return bool(self._callers.blocked or (self.current and not self.pending.calls))

    def has_raised(self) -> bool:
        """Whether the script has been given a PeerError."""
        return self._raised or self.pending.has_raised()

    def tick(self, awaited: int | None = None) -> None:
        """Every wait calls this ten times a second, with the rank that it waits for if that is known."""
        if self.failure:
            self._raised |= threading.current_thread() is not self._progress
            raise type(self.failure)(*self.failure.args)
        if autograd_thread.watcher:
            autograd_thread.check()
        if call := self.current:
            call.awaited = call.awaited if awaited is None else awaited
            if not self.pending.calls and threading.current_thread() is not self._progress:
                call.thread = autograd_thread.caller()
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

    def fail_alone(self, error: HorovodInternalError) -> None:
        """End all calls with an error that the other members come to by themselves."""
        self.failure, self.idle = self.failure or type(error)(*error.args), False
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
                self._start_deferred()
                self._append(events.encode(events.LEAVE, note=why))
            record = Call((None, "shutdown", None), ("shutdown", {}, ()), None, keep_notes)
            self.until(record, lambda: self.pending.left)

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
        self.lock = self.pending.lock = threading.RLock()
        self.idle, self.fast_path, self.run_cached = False, None, _not_cached

    def _encode(self, call: Call) -> tuple[int, bytes]:
        """The length of the entry's head, and the entry."""
        head = events.encode_head(events.OFFER if call.optional else call.entry_kind, call.key, call.spec)
        entry = head + events.encode_note(call.note)
        if len(entry) > events.MAX_ENTRY:
            raise ValueError(
                f"one {call.spec[0]} can take about 20,000 tensors. Split it into several calls."
            )
        return len(head), entry

    def _post(self, call: Call, entry: bytes) -> None:
        self.pending.check_name(call)
        self._start_deferred()
        self.pending.calls.add(call)  # already, so that a report shows it while the log is full
        try:
            self._append(entry)
        except BaseException:
            self.pending.calls.remove(call)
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
            patience = min(self._agreement.patience(), call.limit)
            if not self._await_entry(position, _TICK if logged else min(patience, _TICK), not logged):
                self.tick()
            if (now := time.monotonic()) < began + patience and not logged:
                continue
            if now - call.posted > call.limit:
                call.limit = math.inf
                self.cancel(call)
            with self.lock:
                alone = self._callers.alone(daemons_count=now - began < DAEMON_THREAD_SECONDS)
                state = self._serial - call.serial, alone, user_line()
                if state != logged and not call.done:
                    self._append(events.encode(events.WAIT, note=(logged := state)))
                cycle = self._agreement.cycle()
            cycle_began = min(cycle_began, now) if cycle else math.inf
            if now - cycle_began > DEADLOCK_WARNING_SECONDS and not warned:
                warned = True
                say(f"warning: {cycle}\nThey go on waiting, as another thread may yet make a call.")

    def _await_entry(self, position: int, limit: float, spin: bool) -> bool:
        try:
            return self.log.wait(position, limit, spin)
        except PeerError as lost:
            self.fail(*self._cause(*lost.args))
            return False

    def _cause(self, rank: int, why: str) -> tuple[int, str]:
        return (rank, why) if why.startswith("has left") else self.inquire(rank, why)

    def _read(self, until: Call | None = None) -> None:
        self.idle = False
        for decision in self._agreement.read(until.serial if until else 0):
            if decision[0] == decisions.MISSING:
                self._missing.put(decision[2])
            else:
                self._ready.append(decision)

    def _occupied(self, members: Sequence[int]) -> bool:
        own = self.pending.calls or self._deferred or self._ready or self.failure or self.pending.timeline
        return bool(own) or self._agreement.busy(members)

    def _update_idle(self) -> None:
        self.idle = not self._occupied(self._everyone)

    def _advance(self, call: Call | None = None) -> int | None:
        """Do all that can be done now. Returns the log position to wait at, or None once `call` is done."""
        with self._running:
            try:
                while True:
                    with self.lock:
                        self._start_deferred()
                        if not self._ready and not (call and call.done):
                            self._read(call)
                        if not self._ready:
                            self._update_idle()
                            return None if call and call.done else self.log.position()
                    self.pending.carry_out(*self._ready.popleft())
            except BaseException as error:
                self.abandon(error)

    def _orphan(self, call: Call, leaver: int, why: str) -> None:
        rank, why = self._cause(leaver, why)
        text = f"{why}\nIt is needed for {call.title} at {call.line}."
        if rank != self.rank:
            self._blame(rank, text)
        self.pending.finish(call, error := PeerError(f"{who([rank], self.hosts)} {text}"))
        if self.launched:  # a kernel may wait for that rank too
            self.fail_alone(error)

    def _make_progress(self) -> None:
        with contextlib.suppress(HorovodInternalError):
            while not self._closed:
                woken = self.log.await_wakeup(1)
                if woken and self._callers.blocked:  # two threads would only pass the GIL back and forth
                    continue
                if woken or not self.idle or self._await_entry(self.log.position(), 0, False):
                    position = self._advance()
                    while self.pending.calls and not self._callers.blocked:
                        if not self._await_entry(position or 0, _TICK, False):
                            self.tick()
                        position = self._advance()
                self.tick()
        for call in list(self.pending.calls):
            self.pending.finish(call, PeerError(str(self.failure)))
