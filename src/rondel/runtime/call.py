"""One rank's part in a collective. Timeouts, stall reports and `rondel status` all read this record."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rondel.agreement import events, reports
from rondel.agreement.events import Key, Spec
from rondel.agreement.notes import Notes


def keep_notes(notes: Notes) -> Notes:
    """The `perform` of a call that moves no data."""
    return notes


@dataclass(slots=True, eq=False)
class Call:
    """`perform` moves the data once all ranks agree, and returns the result; a dropped call's is None.

    It may raise MismatchError if it does so on every member. Any other exception ends all communication.
    """

    key: Key
    spec: Spec
    note: Any
    perform: Callable[[Notes], Any]
    optional: bool = False  # dropped, without an error, if it cannot be matched
    entry_kind: int = events.POST  # or RECV_ANY, or FOLD
    passive: bool = False  # its data travels as a note, so no peer needs this rank to make progress
    limit: float = math.inf  # seconds after which a waiting rank cancels it
    timeout: float = 0  # seconds after which the job fails; 0 for the timeout of its group
    cached: tuple[Any, Any] | None = None  # for a deferred call: its native CachedCall, and its tensor
    run_ahead: bool = False  # an asynchronous call on a GPU that is done once it is enqueued: see streams.py
    check: Callable[[Notes], Any] = keep_notes  # the part of `perform` that compares the notes
    on_done: "Callable[[Call], None] | None" = None

    # Written by the engine.
    done: bool = False
    result: Any = None
    error: BaseException | None = None
    line: str = ""  # where it was made; left empty on the fast path, where `thread` is still there
    thread: int = 0  # the last thread to have been blocked in it
    awaited: int | None = None  # the rank whose data it waits for, if the transport knows
    age: float = 0  # seconds, as counted by activity.py
    deferred: bool = False  # a send or recv that was not announced at once
    serial: int = 0
    posted: float = 0
    join: Callable[[], None] | None = None  # makes the current stream wait for a call that has run ahead

    @property
    def title(self) -> str:
        return reports.title(self.key, self.spec[0])
