"""Turns SIGTERM and Slurm's warning signals into a request to save and exit, with a deadline."""

import contextlib
import math
import os
import queue
import signal
import threading
import time
from typing import Any, NoReturn

from rondel import settings
from rondel.bootstrap import elastic_client
from rondel.text.messages import say

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_DUPLICATE_SECONDS = 1.0  # under Slurm, one signal comes both directly and through the launcher


def _requeues(handler: Any) -> bool:
    return str(getattr(handler, "__module__", "")).startswith("submitit.")


class GracefulStop:
    """A signal handler. The script's own are still called, and a signal that it ignores stays ignored.

    If such a handler exits, the exit waits for the last commit. submitit's is not even called until then,
    since it puts the job back in the queue, which ends it.
    """

    def __init__(self) -> None:
        self.received, self.exiting = 0, False
        self._grace = settings.grace_time()
        self._previous: dict[int, Any] = {}
        self._muted_until: dict[int, float] = {}
        self._deferred: dict[int, bool] = {}  # whether each has been called
        self._exit: BaseException | None = None  # what a handler has raised
        self._events: queue.SimpleQueue[int] = queue.SimpleQueue()  # safe in a signal handler
        self._thread = threading.Thread(target=self._enforce_deadline, name="rondel-grace", daemon=True)

    def __enter__(self) -> "GracefulStop":
        if threading.current_thread() is not threading.main_thread():
            say("elastic.run is not in the main thread, so a signal ends the job without a last commit.")
        self._thread.start()
        self.install_handlers()
        return self

    def __exit__(self, *_: object) -> None:
        self._events.put(0)  # ends the thread
        self._thread.join(5)
        if not self.received:  # or a duplicate would kill the rank on its way out
            for number, previous in self._previous.items():
                if signal.getsignal(number) is self:
                    signal.signal(number, previous)

    def install_handlers(self) -> None:
        """Called again at each commit: the script may have set a handler of its own since."""
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if (handler := signal.getsignal(number)) not in (self, signal.SIG_IGN, None):
                    self._previous[number] = handler
                    signal.signal(number, self)

    def request(self, number: int) -> None:
        if _requeues(self._previous.get(number)):
            self._deferred.setdefault(number, False)
        if not self.received:
            self.received = number
            self._events.put(number)

    def __call__(self, number: int, frame: Any) -> None:
        self.request(number)
        previous = self._previous[number]
        if (
            callable(previous)
            and not _requeues(previous)
            and time.monotonic() > self._muted_until.get(number, 0)
        ):
            self._muted_until[number] = math.inf  # the script's handler may chain back to ours
            try:
                previous(number, frame)
            except SystemExit as exit:
                self._exit = self._exit or exit
            finally:
                self._muted_until[number] = time.monotonic() + _DUPLICATE_SECONDS

    def call_deferred(self) -> None:
        for number, called in list(self._deferred.items()):
            self._deferred[number] = True
            try:
                if not called:
                    self._previous[number](number, None)
            except (Exception, SystemExit) as ending:
                self._exit = ending

    def exit(self) -> NoReturn:
        self.call_deferred()
        self.exiting = True
        raise self._exit or SystemExit(128 + self.received)

    def _enforce_deadline(self) -> None:
        if not (number := self._events.get()):
            return
        deadline = time.monotonic() + self._grace
        elastic_client.report("stopping", number)
        with contextlib.suppress(queue.Empty):
            self._events.get(timeout=max(0, deadline - time.monotonic()))
            return
        say(
            f"no commit was saved within {self._grace:g} s of {signal.Signals(number).name}, so the last "
            "checkpoint stands. Commit more often, or raise --grace-time (RONDEL_GRACE_SECONDS)."
        )
        self.call_deferred()
        code = self._exit.code if isinstance(self._exit, SystemExit) else None
        os._exit(code if isinstance(code, int) else 128 + number)


def _in_child() -> None:
    # multiprocessing ends its children with SIGTERM. The warning signals stay harmless to them.
    if isinstance(handler := signal.getsignal(signal.SIGTERM), GracefulStop):
        signal.signal(signal.SIGTERM, handler._previous[signal.SIGTERM])


os.register_at_fork(after_in_child=_in_child)
