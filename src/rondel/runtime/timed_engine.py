"""The engine of a profiled job, which tells the clock of each call. Other jobs run none of this."""

import math
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from rondel.compat import autograd
from rondel.profile import clock
from rondel.profile.clock import Accounts, GpuClock, charge
from rondel.runtime.call import Call
from rondel.runtime.engine import Engine
from rondel.runtime.lines import user_line

_TINY = 16384  # values
_LINE_EVERY = 101  # finding a line takes longer than a tiny call. A prime, so that it falls on each in turn.


def _is_tiny(call: Call) -> bool:
    """Gradients move inside the call that ends a backward pass, and gathered rows are counted in its note."""
    kind, _, tensors = call.spec
    shapes = [
        [call.note[0][index] if size < 0 else size for size in each[2]] for index, each in enumerate(tensors)
    ]
    return kind != "backward" and sum(map(math.prod, shapes)) < _TINY


class TimedEngine(Engine):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.tiny_lines: Counter[str] = Counter()
        self._started: float | None = None  # when calls began to run behind the script
        # The seconds for which other threads have moved data, and since when one does so now.
        self._moved: tuple[float, float | None] = 0.0, None
        self.run_cached = partial(self._run_cached, self.run_cached)

    def run(self, call: Call) -> Any:
        return self._blocked(self._prepare(call), super().run, call)

    def submit(self, call: Call) -> Call:
        if not (tiny := self._prepare(call)):
            self._started = self._started or time.perf_counter()
        return charge(("calls", *tiny), super().submit, call)

    def wait(self, call: Call) -> Any:
        return self._blocked(("tiny",) * _is_tiny(call), super().wait, call)

    def until(self, call: Call, condition: Callable[[], bool]) -> None:
        self._blocked((), super().until, call, condition)

    def watch(self, call: Call, work: Any) -> Any:
        if not (tiny := self._count(_is_tiny(call))):
            self._started = self._started or time.perf_counter()
        return _TimedWork(work, partial(self._blocked, tiny, work.wait))

    def _run_cached(self, run_cached: Callable[..., bool], *args: Any) -> bool:
        """It agrees and moves in one native call."""
        tiny = ("tiny",) * (getattr(args[3], "shape", None) is not None and args[3].numel() < _TINY)
        return bool(charge(("calls", *tiny), run_cached, *args) and self._count(bool(tiny)) is not None)

    def _count(self, tiny: bool) -> Accounts:
        if tiny and (current := clock.current):
            current.totals["tiny calls"] += 1
            if not current.totals["tiny calls"] % _LINE_EVERY:
                self.tiny_lines[user_line()] += 1
        return ("tiny",) * tiny

    def _prepare(self, call: Call) -> Accounts:
        tiny = self._count(_is_tiny(call))
        if not isinstance(clock.current, GpuClock):
            call.perform = partial(self._move, ("moving", *tiny), call.perform)
        return tiny

    def _move(self, accounts: Accounts, perform: Callable[[Any], Any], notes: Any) -> Any:
        if not (current := clock.current) or current.caller() == current.thread:
            return charge(accounts, perform, notes)
        self._moved = self._moved[0], time.perf_counter()
        try:
            return perform(notes)
        finally:
            self._moved = self._moved_by_others(), None

    def _moved_by_others(self) -> float:
        seconds, since = self._moved
        return seconds + (time.perf_counter() - since if since else 0)

    def _blocked(self, tiny: Accounts, function: Callable[..., Any], *args: Any) -> Any:
        """While another thread moves this rank's data, the script does not wait for other ranks."""
        if not (current := clock.current) or current.caller() != current.thread:
            return function(*args)
        if self._started:
            current.totals["overlapped"] += time.perf_counter() - self._started
            self._started = None
        if isinstance(current, GpuClock):  # NCCL's kernels both wait and move
            return charge(("calls", *tiny), function, *args)
        totals, before, waited = current.totals, self._moved_by_others(), current.totals["waiting"]
        result = charge(("waiting", *tiny), function, *args)
        moved = min(self._moved_by_others() - before, totals["waiting"] - waited)
        totals["waiting"] -= moved
        totals["moving"] += moved
        return result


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
