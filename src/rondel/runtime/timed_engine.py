"""The engine of a profiled job, which tells the clock of each call. Other jobs run none of this."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from torch import Tensor

from rondel.compat import autograd
from rondel.profile import clock
from rondel.profile.clock import GpuClock, charge
from rondel.runtime.call import Call
from rondel.runtime.engine import Engine
from rondel.runtime.lines import user_line

_TINY = 16384  # values
_CALLS, _WAITING = ([(name,), (name, "tiny")] for name in ("calls", "waiting"))  # by whether a call is tiny
_LINE_EVERY = 101  # finding a line takes longer than a tiny call. A prime, so that it falls on each in turn.


def _is_tiny(call: Call) -> bool:
    """Gradients move inside the call that ends a backward pass, and gathered rows are counted in its note."""
    kind, _, tensors = call.spec
    values = 0
    for index, each in enumerate(tensors):
        values += math.prod([call.note[0][index] if size < 0 else size for size in each[2]])
    return kind != "backward" and values < _TINY


class TimedEngine(Engine):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.tiny_lines: Counter[str] = Counter()
        self._started = 0.0  # when calls began to run behind the script, if any do
        self._moved = 0.0, 0.0  # the seconds for which any thread has moved data, and since when one does now
        self.run_cached = partial(self._run_cached, self.run_cached)

    def run(self, call: Call) -> Any:
        call.perform = partial(self._move, call.perform)
        return self._blocked(self._count(_is_tiny(call)), super().run, call)

    def submit(self, call: Call) -> Call:
        call.perform = partial(self._move, call.perform)
        return charge(_CALLS[self._start(call)], super().submit, call)

    def wait(self, call: Call) -> Any:
        return self._blocked(_is_tiny(call), super().wait, call)

    def until(self, call: Call, condition: Callable[[], bool]) -> None:
        self._blocked(False, super().until, call, condition)

    def watch(self, call: Call, work: Any) -> Any:
        return _TimedWork(work, partial(self._blocked, self._start(call), work.wait))

    def _run_cached(self, run_cached: Callable[..., bool], *args: Any) -> bool:
        """It agrees and moves in one native call. The fourth argument is not yet known to be a tensor."""
        tiny = isinstance(args[3], Tensor) and args[3].numel() < _TINY
        if done := bool(charge(_CALLS[tiny], run_cached, *args)):
            self._count(tiny)
        return done

    def _count(self, tiny: bool) -> bool:
        if tiny and (current := clock.current):
            current.totals["tiny calls"] = count = current.totals["tiny calls"] + 1
            if not count % _LINE_EVERY:
                self.tiny_lines[user_line()] += 1
        return tiny

    def _start(self, call: Call) -> bool:
        if not (tiny := self._count(_is_tiny(call))):
            self._started = self._started or perf_counter()
        return tiny

    def _move(self, perform: Callable[[Any], Any], notes: Any) -> Any:
        self._moved = seconds, since = self._moved[0], perf_counter()
        try:
            return perform(notes)
        finally:
            self._moved = seconds + perf_counter() - since, 0.0

    def _moved_by(self, now: float) -> float:
        seconds, since = self._moved
        return seconds + (since and now - since)

    def _blocked(self, tiny: bool, function: Callable[..., Any], *args: Any) -> Any:
        """Counts as waiting, but for the time in which this thread or another moves the rank's data."""
        if not (current := clock.current) or current.thread != current.caller():
            return function(*args)
        totals = current.totals
        if self._started:
            totals["overlapped"] += perf_counter() - self._started
            self._started = 0.0
        if type(current) is GpuClock:  # NCCL's kernels both wait and move
            return charge(_CALLS[tiny], function, *args)
        if current.accounts[0] == "waiting":  # the engine waits for a call of its own, inside another
            return function(*args)
        before, moved = current.switch(_WAITING[tiny]), self._moved_by(perf_counter())
        try:
            return function(*args)
        finally:
            moved = self._moved_by(perf_counter()) - moved
            totals["waiting"] -= moved
            totals["moving"] += moved
            current.switch(before)


class _TimedWork:
    """NCCL's Work, with another `wait`."""

    def __init__(self, work: Any, wait: Callable[[], Any]) -> None:
        self._work, self.wait = work, wait

    def get_future(self) -> Any:
        if autograd.graph_task_id() >= 0:  # DDP holds its stream back in C++, just after this callback
            autograd.queue_callback(self.wait)
        return self._work.get_future()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)
