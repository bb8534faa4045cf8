"""Profiles a job: follows the optimizer's steps, and at the end has rank 0 report on all ranks."""

import contextlib
from typing import Any

from torch.optim import Optimizer

from rondel import settings
from rondel.bootstrap.rendezvous import JobInfo
from rondel.compat import instruments
from rondel.errors import brief, name_ranks
from rondel.profile import clock, page, workers
from rondel.profile.record import Record
from rondel.profile.verdicts import Profile, Summary
from rondel.runtime import autograd_thread, steps
from rondel.runtime.timed_engine import TimedEngine
from rondel.text import tables
from rondel.text.messages import say

_GATHER_SECONDS, _INTERRUPTED_SECONDS = 10.0, 2.0  # for which rank 0 waits for the others to finish


class Profiler:
    def __init__(self, info: JobInfo, engine: TimedEngine) -> None:
        self._info, self._engine, self._path = info, engine, settings.profile_file()
        self._record: Record | None = None
        self._lead, self._others = 0, set[int]()
        workers.start()
        instruments.time_loading(clock.charged("data"), workers.timed)
        self._hook = steps.after_each(self._on_step)

    def _on_step(self, optimizer: Optimizer) -> None:
        """Of several optimizers, the one that steps most often sets the pace."""
        if self._lead not in (0, key := id(optimizer)) and key not in self._others:
            return self._others.add(key)
        self._lead = key
        self._others.clear()
        if current := clock.current:
            current.thread = autograd_thread.caller()
            current.end_step()
        elif not self._record:  # so the first step, which warms up, is left out
            self._start(optimizer)

    def _start(self, optimizer: Optimizer) -> None:
        instruments.time_saving(clock.charged("checkpoints"))
        params = (param for group in optimizer.param_groups for param in group["params"])
        gpu = next((param.device for param in params if param.is_cuda), None)
        self._record = Record(self._info.interface if len(self._info.hosts) > 1 else None, bool(gpu))
        given = autograd_thread.caller, self._record.add
        clock.current = clock.GpuClock(*given, gpu) if gpu else clock.Clock(*given)

    def summary(self, recent: bool = False) -> Summary | None:
        """Any thread may ask."""
        lines = self._engine.tiny_lines.copy().most_common(1)
        summary = self._record.summary(recent) if self._record else None
        return summary and summary | {"line": lines[0][0] if lines else None}

    def close(self, error: BaseException | None) -> None:
        """After this rank has left, so that nobody waits for it. A job that has failed gets no report."""
        self._hook.remove()
        clock.stop()
        interrupted, info = isinstance(error, KeyboardInterrupt), self._info
        if isinstance(error, Exception) or (self._engine.failure and not interrupted):
            return
        own = self.summary(), self._record.history() if self._record and self._path else None
        seconds = 0 if info.rank else _INTERRUPTED_SECONDS if interrupted else _GATHER_SECONDS
        found = {info.rank: own}
        with contextlib.suppress(OSError):  # the store has ended with rank 0, or with the launcher
            found = info.store.gather(
                "profile", info.rank, info.size, own, seconds, [] if info.rank else None
            )
        if info.rank == 0:
            self._report(found)

    def _report(self, found: dict[int, Any]) -> None:
        if not (summaries := {rank: summary for rank, (summary, _) in found.items() if summary}):
            return say("there is no profile: it needs two steps of a torch.optim optimizer.")
        profile = Profile(summaries, self._info.host_names)
        count = max(each["steps"] for each in summaries.values())
        title = f"profile of {count:,} step{'s' * (count > 1)}"
        if absent := set(range(self._info.size)) - set(summaries):
            title += f", without {name_ranks(absent)}, which took no steps or had not finished"
        say("\n".join([f"{title}:", *tables.align(profile.rows()), profile.verdict().text]))
        if self._path:
            try:
                page.write(self._path, title, profile, {r: found[r][1] for r in summaries if found[r][1]})
            except Exception as error:  # the job still has to close
                return say(f"could not write the profile's page: {brief(error)}")
            say(f"wrote {self._path}")
