"""The calls that have been enqueued on NCCL, until the GPU has finished them.

torch's watchdog completes a future for each, so no thread of rondel has to ask CUDA, which would spoil
another thread's capture of a graph. The future holds no tensor. It lags by up to a tenth of a second.
"""

import time
from collections.abc import Callable
from typing import Any

import torch

from rondel import settings
from rondel.runtime.call import Call, keep_notes
from rondel.runtime.lines import user_line

_TIMEOUT = 1  # c10d::WorkResult, in which 0 is success
_SWEEP_SECONDS = 0.02  # or each call would ask about the thousands that the watchdog has yet to report


class Launched:
    """Any thread may use it."""

    def __init__(self, timeouts: dict[str, float]) -> None:
        self._timeouts = timeouts  # the engine's
        self._outcomes: dict[Call, Any] = {}
        self._swept = 0.0

    def __bool__(self) -> bool:
        return bool(self._outcomes)

    def calls(self) -> list[Call]:
        return list(self._outcomes)

    def begin(self, call: Call) -> Call:
        """The record that stands for `call`. Enqueueing can block too: NCCL connects when it first has to."""
        timeout = 0 if call.key[1].split()[0] in self._timeouts else settings.nccl_timeout()
        record = Call(call.key, call.spec, None, keep_notes, timeout=timeout, line=call.line or user_line())
        self._outcomes[record] = None
        return record

    def add(self, record: Call, work: Any) -> None:
        if torch.cuda.is_current_stream_capturing():  # nothing runs now, and the watchdog never hears of it
            self._outcomes.pop(record, None)
        else:
            self._outcomes[record] = work.get_future_result()

    def wait(self, check: Callable[[], None], space: str | None = None) -> None:
        """For all calls, or one group's, whatever their streams. `check` must sweep."""
        for record in self.calls():
            while space in (None, record.key[1].split()[0]) and not record.done:
                time.sleep(0.005)
                check()

    def sweep(self) -> str | None:
        """Forget the calls that have finished. Returns what is to be said of the first that has failed."""
        if (now := time.monotonic()) < self._swept + _SWEEP_SECONDS:
            return None
        for record, outcome in self._outcomes.copy().items():
            if outcome is None or not outcome.done():
                continue
            if code := outcome.value():
                what = "timed out" if code == _TIMEOUT else "got an error from NCCL"
                return f"{what} in {record.title} at {record.line}. Set NCCL_DEBUG=WARN to see why."
            record.done = True
            self._outcomes.pop(record, None)
        self._swept = now  # only now, so that a failure is told to everyone who asks
        return None
