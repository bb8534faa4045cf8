"""Charges each moment of the thread that trains to one phase, from one optimizer step to the next.

Besides the phases of verdicts.py there are two accounts. "calls" is time in calls that one rank cannot split
into moving and waiting. "tiny" is charged alongside another, for the time in calls that carry few values.
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch

from rondel.profile.verdicts import COUNTED

Accounts = tuple[str, ...]
Totals = dict[str, float]
_Function = TypeVar("_Function", bound=Callable[..., Any])

_MOST_MARKS = 1024

current: "Clock | None" = None  # while a job is profiled, from its first step


class Clock:
    """`caller()` identifies the running thread. `on_step` is given the totals at the end of each step."""

    def __init__(self, caller: Callable[[], int], on_step: Callable[[Totals], None]) -> None:
        self.caller, self.thread, self._on_step = caller, caller(), on_step
        self.totals: Totals = dict.fromkeys(("steps", *COUNTED), 0)
        self.accounts: Accounts = ("computing",)
        self._since = time.perf_counter()

    def switch(self, accounts: Accounts) -> Accounts:
        """Returns those that were charged until now."""
        before, now = self.accounts, time.perf_counter()
        for name in before:
            self.totals[name] += now - self._since
        self.accounts, self._since = accounts, now
        return before

    def end_step(self) -> None:
        self.switch(self.accounts)
        self.totals["steps"] += 1
        self._on_step(self.totals)


class GpuClock(Clock):
    """Times the stream, not the CPU, which runs ahead of it. Events are read once they have happened."""

    def __init__(self, caller: Callable[[], int], on_step: Callable[[Totals], None], device: Any) -> None:
        super().__init__(caller, on_step)
        self._stream = torch.cuda.current_stream(device)
        self._last = self._stream.record_event(torch.cuda.Event(enable_timing=True))
        # An event, the accounts of the time before it, and whether it ends a step.
        self._marks: list[tuple[Any, Accounts, bool]] = []
        self._earlier: list[tuple[Any, Accounts, bool]] = []

    def switch(self, accounts: Accounts, ends_step: bool = False) -> Accounts:
        before, self.accounts = self.accounts, accounts
        if not torch.cuda.is_current_stream_capturing():
            event = self._stream.record_event(torch.cuda.Event(enable_timing=True))
            self._marks.append((event, before, ends_step))
            if ends_step or not len(self._marks) % _MOST_MARKS:
                self._read()
        return before

    def end_step(self) -> None:
        self.switch(self.accounts, ends_step=True)

    def _read(self) -> None:
        if self._earlier and not self._earlier[-1][0].query():
            return
        for event, accounts, ends_step in self._earlier:
            seconds, self._last = self._last.elapsed_time(event) / 1e3, event
            for name in accounts:
                self.totals[name] += seconds
            if ends_step:
                self.totals["steps"] += 1
                self._on_step(self.totals)
        self._earlier, self._marks = self._marks, []


def charge(accounts: Accounts, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`. Its time goes to `accounts`, but for what an inner `charge` takes."""
    if not (clock := current) or clock.caller() != clock.thread:
        return function(*args, **kwargs)
    before = clock.switch(accounts)
    try:
        return function(*args, **kwargs)
    finally:
        clock.switch(before)


@functools.cache
def charged(phase: str) -> Callable[[_Function], _Function]:
    """`charge` as a decorator."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            return charge((phase,), function, *args, **kwargs)

        return cast(_Function, timed)

    return decorate


def batches(source: Any) -> Iterator[Any]:
    """Yields what a loader's generator does, and keeps no reference to it."""
    with contextlib.closing(source), contextlib.suppress(StopIteration):
        while True:
            yield charge(("data",), next, source)


def stop() -> None:
    global current
    current = None


os.register_at_fork(after_in_child=stop)
