"""Turns SIGTERM and Slurm's warning signals into a request to save and exit, with a deadline."""

import contextlib
import math
import os
import queue
import signal
import threading
import time
from typing import Any

from rondel import settings
from rondel.bootstrap import elastic_client
from rondel.text.messages import say

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_ECHO_SECONDS = 1.0  # under Slurm, one signal comes both directly and through the launcher

_active: "Stop | None" = None


class Stop:
    """The script's own handlers are still called, and a signal that it ignores stays ignored."""

    def __init__(self) -> None:
        self.received = 0
        self._grace = settings.grace_time()
        self._theirs: dict[int, Any] = {}
        self._last: dict[int, float] = {}
        self._ours = self._handle
        self._events: queue.SimpleQueue[int] = queue.SimpleQueue()  # which is safe in a handler
        self._thread = threading.Thread(target=self._enforce, name="rondel-grace", daemon=True)

    def __enter__(self) -> "Stop":
        global _active
        _active = self
        if threading.current_thread() is not threading.main_thread():
            say("hvd.elastic.run is not in the main thread, so a signal ends the job without a last commit.")
        self._thread.start()
        self.listen()
        return self

    def __exit__(self, *_: object) -> None:
        global _active
        _active = None
        self._events.put(0)
        self._thread.join(5)
        if not self.received:  # or an echo would kill the rank on its way out
            self._give_back(*self._theirs)

    def listen(self) -> None:
        """Call now and then: the script may have set a handler of its own since."""
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if (handler := signal.getsignal(number)) not in (self._ours, signal.SIG_IGN, None):
                    self._theirs[number] = handler
                    signal.signal(number, self._ours)

    def _give_back(self, *numbers: int) -> None:
        for number in numbers:
            if signal.getsignal(number) is self._ours:
                signal.signal(number, self._theirs[number])

    def request(self, number: int) -> None:
        if not self.received:
            self.received = number
            self._events.put(number)

    def _handle(self, number: int, frame: Any) -> None:
        self.request(number)
        if callable(theirs := self._theirs[number]) and time.monotonic() > self._last.get(number, -math.inf):
            self._last[number] = math.inf  # their handler may call the one that it replaced
            try:
                theirs(number, frame)
            finally:
                self._last[number] = time.monotonic() + _ECHO_SECONDS

    def _enforce(self) -> None:
        if not (number := self._events.get()):
            return
        deadline = time.monotonic() + self._grace
        elastic_client.report_stop(number)
        with contextlib.suppress(queue.Empty):
            self._events.get(timeout=max(0, deadline - time.monotonic()))
            return
        say(
            f"no commit was saved within {self._grace:g} s of {signal.Signals(number).name}, so the last "
            "checkpoint stands. Commit more often, or raise --grace-time (RONDEL_GRACE_SECONDS)."
        )
        os._exit(128 + number)


def _in_child() -> None:
    # multiprocessing ends its children with SIGTERM. The warning signals stay harmless to them.
    if _active:
        _active._give_back(signal.SIGTERM)


os.register_at_fork(after_in_child=_in_child)
