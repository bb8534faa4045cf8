"""The calls that this rank has announced and that have yet to end, and what each verdict does to them."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from rondel.agreement import decisions, matcher, notes, reports
from rondel.agreement.events import Key, Spec
from rondel.agreement.notes import Notes
from rondel.errors import DeadlockError, MismatchError, PeerError
from rondel.runtime.call import Call, keep_notes
from rondel.runtime.timeline import Timeline


class Pending:
    """`lock` is the engine's. `orphaned(call, rank, why)` must finish a call of which a member has left."""

    def __init__(
        self,
        hosts: Sequence[str],
        lock: threading.RLock,
        submit: Callable[[Call], object],
        orphaned: Callable[[Call, int, str], None],
    ) -> None:
        self._hosts, self.lock, self._submit, self._orphaned = hosts, lock, submit, orphaned
        self.calls: set[Call] = set()  # a thread without the lock must copy it first
        self.undecided: dict[int, Call] = {}  # by serial
        self.performing: Call | None = None
        self.left = False  # this rank's LEAVE has been seen
        self.stand_in: Callable[[Key, Spec, Notes], None] = lambda key, spec, notes: None
        self.timeline: Timeline | None = None
        self._names: set[Key] = set()
        self._peer_errors: deque[BaseException] = deque(maxlen=256)

    def check_name(self, call: Call) -> None:
        if call.key in self._names:
            raise ValueError(
                f"{call.title} is still pending on this rank. Wait for it first, or use another name."
            )

    def add(self, call: Call) -> None:
        self.undecided[call.serial] = call
        self.calls.add(call)
        if call.key[2] is not None:
            self._names.add(call.key)

    def finish(self, call: Call, error: BaseException | None = None) -> None:
        with self.lock:
            if call not in self.calls:
                return
            self.calls.remove(call)
            self._names.discard(call.key)
            call.error, call.done = error, True
            if isinstance(error, PeerError):
                self._peer_errors.append(error)
        if call.on_done:
            call.on_done(call)

    def has_raised(self) -> bool:
        """Whether a call has ended with a PeerError that has since been raised."""
        return any(error.__traceback__ for error in list(self._peer_errors))

    def carry_out(self, verb: str, serial: int, detail: Any) -> None:
        """One thread at a time, in the order of the decisions. agreement/decisions.py lists the verbs."""
        if verb == decisions.LEFT:
            self.left = True
            return
        if verb == decisions.STAND_IN:
            key, spec, packed = detail
            with contextlib.suppress(MismatchError):
                self.stand_in(key, spec, notes.unpack(packed, ()))
            return
        call = self.undecided.pop(serial)
        if verb == matcher.RUN:
            self._perform(call, notes.unpack(detail, call.key[0] or range(len(self._hosts))))
        elif verb == matcher.MISMATCH:
            self._raise_mismatch(call, *detail)
        elif verb == matcher.DEADLOCK:
            self.finish(call, DeadlockError(detail))
        elif verb == matcher.ORPHANED:
            self._orphaned(call, *detail)
        else:
            self.finish(call)

    def _perform(self, call: Call, found: Notes) -> None:
        started, error, self.performing = time.monotonic(), None, call
        try:
            call.result = call.perform(found)
        except MismatchError as refusal:
            error = refusal
        finally:
            self.performing = None
        if timeline := self.timeline:
            timeline.record(call.spec[0], call.key[2], call.posted, started, time.monotonic())
        self.finish(call, error)

    def _raise_mismatch(self, call: Call, key: Key, specs: dict[int, Spec], found: dict[int, bytes]) -> None:
        # Entries carry no source line, which costs time to find. So the ranks exchange theirs only now.
        def conclude(lines: Call) -> None:
            text = reports.mismatch(key, specs, found, lines.result or {}, self._hosts)
            self.finish(call, MismatchError(text))

        lines = Call((key[0], "lines", None), ("lines", {}, ()), call.line, keep_notes, on_done=conclude)
        self._submit(lines)
