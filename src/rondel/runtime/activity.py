"""Reads the engine's record of calls from another thread, for timeouts, stall reports and `rondel status`."""

import threading
import traceback
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from types import FrameType

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from rondel.agreement import events
from rondel.health.rank_status import PendingCall, RankStatus, as_ranges
from rondel.profile.verdicts import Summary
from rondel.runtime.call import Call
from rondel.runtime.engine import Engine
from rondel.runtime.lines import user_line
from rondel.system import frames
from rondel.text.tables import who

SAMPLE_SECONDS = 0.1
_SAMPLES = 300
_LONGEST_GAP = 0.5  # more time between two samples is a suspension, or a call that held the GIL

_steps: Counter[int] = Counter()


def _count_step(optimizer: object, *_: object) -> None:
    # A count that changes would have the step compiled anew.
    if not torch.compiler.is_compiling() and "_rondel_trial" not in vars(optimizer):
        _steps[id(optimizer)] += 1


register_optimizer_step_post_hook(_count_step)


class Activity:
    """Made by the thread that trains. One other thread calls the methods."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._thread = engine, threading.get_ident()
        self._samples: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)  # time in all, and blocked
        self.profile: Callable[[bool], Summary | None] = lambda recent: None
        self._position = -1
        self._log_silence = 0.0  # time with a call unfinished since any rank last finished one
        self._moving: tuple[Call | None, float] = None, 0  # the call that moves data, and for how long it has

    def sample(self, elapsed: float) -> float:
        """Age the calls, and enforce their timeouts. Returns for how long the rank has been stalled."""
        engine, counted = self._engine, min(elapsed, _LONGEST_GAP)
        engine.launched.sweep()
        calls, position = engine.calls(), engine.log.position()
        self._samples.append((elapsed, counted * engine.blocked()))
        self._log_silence = self._log_silence + counted if calls and position == self._position else 0
        self._position = position
        current, (before, seconds) = engine.current, self._moving
        self._moving = current, seconds + counted if current is before else 0
        for call in calls:
            # As on Gloo, an isend or irecv has no timeout until it is waited for.
            if call.spec[0] != events.P2P or call.thread or call is engine.current:
                timeout = call.timeout or engine.timeouts.get(call.key[1].split()[0], 0)
                if call.age >= timeout > 0 and not engine.failure:
                    self._time_out(call, timeout)
                call.age += counted
        return max(map(self._stalled, calls), default=0)

    def transfer(self, least: float) -> list[int]:
        """The members of the call that has been moving data for `least` seconds, if there is one."""
        call, seconds = self._moving
        return list(self._members(call)) if call and seconds >= least else []

    def awaited_among(self, ranks: Collection[int], least: float) -> int | None:
        """The first of `ranks` whose host has a member of a call that has stalled for `least` seconds."""
        hosts, calls = self._engine.hosts, self._engine.calls() if ranks else []
        groups = {self._members(call) for call in calls if self._stalled(call) > least}
        needed = {hosts[member] for members in groups for member in members}
        return next((rank for rank in ranks if hosts[rank] in needed), None)

    def status(self, with_stack: bool) -> RankStatus:
        engine, calls = self._engine, sorted(self._engine.calls(), key=self._stalled, reverse=True)
        oldest = {call.key: call for call in reversed(calls)}
        stack = traceback.walk_stack(self._frame(calls[0] if calls else None)) if with_stack else ()
        total = sum(elapsed for elapsed, _ in self._samples)
        return RankStatus(
            state="waiting" if engine.blocked() else "running",
            step=max([*_steps.values()], default=0),
            waiting_share=round(sum(blocked for _, blocked in self._samples) / total, 3) if total else None,
            calls=[self._describe(call) for call in calls if oldest[call.key] is call],
            stack=[(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in stack][::-1],
            profile=self.profile(True),
        )

    def _members(self, call: Call) -> Sequence[int]:
        return call.key[0] or range(len(self._engine.hosts))

    def _stalled(self, call: Call) -> float:
        """A join, or an unmatched send or recv, may rightly stay pending for as long as other calls go on."""
        open_ended = call.spec[0] in events.OPEN_ENDED and call is not self._engine.current
        return self._log_silence if open_ended else call.age

    def _describe(self, call: Call) -> PendingCall:
        members = as_ranges(self._members(call))
        return PendingCall(
            key=repr((members, *call.key[1:])),
            call=call.title,
            line=call.line or user_line(self._frame(call)),
            members=members,
            seconds=self._stalled(call),
        )

    def _frame(self, call: Call | None) -> FrameType:
        """Where the thread that is blocked in `call` is, or else the one that trains. For display only."""
        found = frames.of_threads()
        threads = call and call.thread, self._thread, threading.main_thread().ident
        return next(found[thread] for thread in threads if thread in found)

    def _time_out(self, call: Call, timeout: float) -> None:
        """Calls match by order, so after one is given up no later one can be trusted, on any rank."""
        engine = self._engine
        awaited = [call.awaited] if call.awaited is not None else engine.missing(call)
        if call.done:
            return
        others = [rank for rank in self._members(call) if rank != engine.rank] or [engine.rank]
        whom = who(awaited, engine.hosts) if awaited else f"data from {who(others, engine.hosts)}"
        where = "{call} at {line}".format(**self._describe(call))
        fix = "raise RONDEL_NCCL_TIMEOUT_SECONDS"
        if call.key[1].split()[0] in engine.timeouts:
            fix = "pass a larger timeout to init_process_group or new_group"
        text = f"timed out after {timeout:g} s in {where}, waiting for {whom}. To wait longer, {fix}."
        engine.fail(engine.rank, text)
