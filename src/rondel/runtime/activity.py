"""What this rank is doing, found by looking at its engine from another thread, which costs a call nothing."""

import gc
import sys
import threading
import traceback
from collections import Counter, deque
from types import FrameType

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from rondel.health.survey import PendingCall, RankStatus
from rondel.runtime import reports
from rondel.runtime.engine import Call, Engine
from rondel.runtime.events import Key, Spec
from rondel.runtime.group import Group

SAMPLE_SECONDS = 0.1
_SAMPLES = 300
_LONGEST_GAP = 0.5  # more time between two samples is a suspension, or a call that held the GIL
_OPEN_ENDED = ("join", "send/recv")  # these may stay pending for as long as other calls go on

_steps: Counter[int] = Counter()


def _count_step(optimizer: object, *_: object) -> None:
    if not torch.compiler.is_compiling():  # a count that changes would have the step compiled anew
        _steps[id(optimizer)] += 1


register_optimizer_step_post_hook(_count_step)


def _frames() -> dict[int, FrameType]:
    collecting = gc.isenabled()
    gc.disable()  # before Python 3.12, a collection inside this call can deadlock
    try:
        return sys._current_frames()
    finally:
        if collecting:
            gc.enable()


def _call_in(frame: FrameType) -> tuple[Key, Spec] | None:
    """The call that a thread is in. The quick paths record it nowhere but in their variables."""
    for each, _ in traceback.walk_stack(frame):
        if each.f_code in (Engine.run.__code__, Engine.wait.__code__):
            return each.f_locals["call"].key, each.f_locals["call"].spec
        # The shortcut is native and has no frame, so its caller's must serve.
        if "shortcut" in each.f_code.co_names and isinstance(group := each.f_locals.get("group"), Group):
            return group.key("allreduce", each.f_locals.get("name")), ("allreduce", {}, ())
        if each.f_code is Engine.until.__code__ and each.f_back:
            if call := each.f_back.f_locals.get("call"):
                return call.key, call.spec
            kind = "shutdown" if each.f_back.f_code is Engine.leave.__code__ else "recv"
            return (None, kind, None), (kind, {}, ())
    return None


def _pending(key: Key, spec: Spec, line: str, seconds: float) -> PendingCall:
    return PendingCall(
        key=repr(key), call=reports.title(key, spec), line=line, members=key[0], seconds=seconds
    )


class Activity:
    """Made by the thread that trains. One other thread calls the methods."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._thread = engine, threading.get_ident()
        self._samples: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)  # time in all, and waiting
        self._ages: dict[Call, float] = {}
        self._position = -1
        self._still = 0.0  # time in a call since the job's log last grew

    def _blocked(self) -> bool:
        if free := self._engine.lock.acquire(blocking=False):
            self._engine.lock.release()
        return bool(self._engine.waiters) or not free

    def sample(self, elapsed: float) -> float:
        """Returns for how long the rank has been kept waiting, a suspension left out."""
        blocked, calls, position = self._blocked(), self._engine.pending(), self._engine.log.position()
        counted = min(elapsed, _LONGEST_GAP)
        self._samples.append((elapsed, counted * blocked))
        moved, self._position = position != self._position, position
        self._still = self._still + counted if (blocked or calls) and not moved else 0
        self._ages = {
            call: self._still if call.spec[0] in _OPEN_ENDED else self._ages.get(call, -counted) + counted
            for call in calls
        }
        return max([self._still, *self._ages.values()])

    def status(self, with_stack: bool) -> RankStatus:
        frame, inside = self._look()
        calls = [_pending(c.key, c.spec, c.line, self._ages.get(c, 0)) for c in self._engine.pending()]
        oldest = {call["key"]: call for call in sorted(calls, key=lambda call: call["seconds"])}
        calls = list(oldest.values())
        if inside and repr(inside[0]) not in oldest:
            calls.insert(0, _pending(*inside, reports.user_line(frame), self._still))
        stack = [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in traceback.walk_stack(frame)]
        total = sum(elapsed for elapsed, _ in self._samples)
        return RankStatus(
            state="waiting" if inside else "running",
            step=max([*_steps.values()], default=0),
            waiting_share=round(sum(waiting for _, waiting in self._samples) / total, 3) if total else None,
            calls=sorted(calls, key=lambda call: -call["seconds"]),
            stack=stack[::-1] if with_stack else [],
        )

    def _look(self) -> tuple[FrameType, tuple[Key, Spec] | None]:
        """The training thread's frame and the call that it is in, unless only another thread is in one."""
        frames = _frames()
        training = frames.get(self._thread) or frames[threading.main_thread().ident or 0]
        for frame in [training, *(frames.values() if self._blocked() else ())]:
            if inside := _call_in(frame):
                return frame, inside
        return training, None
