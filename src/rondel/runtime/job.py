"""Starts and ends this process's part in a job. Both doors share one."""

import atexit
import contextlib
import copy
import os
import sys
import threading
from typing import Any

import torch

from rondel import settings
from rondel.agreement.client import Agreement, MonitorClient
from rondel.agreement.replay import Replay
from rondel.bootstrap import banner, placement, rendezvous
from rondel.errors import StartError, brief, name_ranks
from rondel.profile import page
from rondel.runtime import collectives, direct, monitor_client, objects, threads
from rondel.runtime.engine import Engine
from rondel.runtime.group import Group
from rondel.runtime.numerics import Checker
from rondel.runtime.profiling import Profiler
from rondel.runtime.timed_engine import TimedEngine
from rondel.runtime.timeline import Timeline
from rondel.text.messages import say
from rondel.transport.routes import Routes


class Job:
    def __init__(self, info: rendezvous.JobInfo) -> None:
        self.info, self.rank, self.size = info, info.rank, info.size
        self.host_index = next(index for index, ranks in enumerate(info.hosts) if self.rank in ranks)
        self.doors: set[str] = set()
        self.routes = Routes(
            info, lambda awaited: self.engine.tick(awaited), lambda work: self.engine.note_launch(work)
        )
        self.has_subgroups = False
        host = self.routes.host if self.routes.local else None
        monitor, relay = monitor_client.connect(info, with_relay=not host)
        agreement: Agreement
        if host:
            agreement, self._client = Replay(self.rank, info.host_names, host.log), None
        else:
            agreement = self._client = MonitorClient(self.rank, relay[0], lambda: self.engine.tick())
        kind = TimedEngine if settings.profile() else Engine
        self.engine: Engine = kind(self.rank, info.host_names, agreement, self._blame)
        self.engine.pending.stand_in = lambda key, *call: collectives.stand_in(self.group(key[0]), *call)
        self.engine.checked = self.routes.checked
        self._profiler = Profiler(info, self.engine) if isinstance(self.engine, TimedEngine) else None
        self._checker = Checker(info, self.group()) if settings.check_numerics() else None
        self.health = monitor_client.Health(monitor, self.engine, self.routes.nccl)
        if self._profiler:
            self.health.activity.profile = self._profiler.summary
        self.engine.inquire = self.health.inquire
        banner.announce(info, self.routes.name, self.routes.rdma)
        if path := settings.timeline():
            self.record(path)

    def group(self, members: tuple[int, ...] | None = None, space: str | None = None) -> Group:
        """Needs no communication. Calls with a `space` match by order alone, as torch.distributed's do."""
        return Group(self.engine, self.routes, members or tuple(range(self.size)), space)

    def usual_gpu(self) -> torch.device:
        """The one that a script would take: that of this rank's place on its host."""
        return torch.device("cuda", self.info.host.index(self.rank) % torch.cuda.device_count())

    def record(self, path: str | os.PathLike[str] | None, mark_cycles: bool = False) -> None:
        """Have rank 0 write a timeline to `path`, or stop if that is None."""
        pending = self.engine.pending
        with self.engine.lock:
            if pending.timeline:
                pending.timeline.close()
                pending.timeline = None
            if path and self.rank == 0:
                pending.timeline, self.engine.idle = Timeline(path, mark_cycles), False

    def _blame(self, rank: int, text: str) -> None:
        self.health.blame(rank, text)
        if self.engine.failure:
            self.routes.gloo.interrupt()
        if self.info.launcher != "rondel":
            return
        with contextlib.suppress(OSError):  # so that the launcher reports the cause, not its echoes
            store = copy.copy(self.info.store)
            store.prefix = ""
            store.set("cause", {"rank": rank, "text": text}, replace=False)

    def close(self) -> None:
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        clean = bool(self.routes.nccl) and not isinstance(error, Exception | KeyboardInterrupt)
        clean = clean and direct.ends_well(self.engine, checks_only=True)  # leaving would orphan them
        self.engine.leave(f"has left after {brief(error)}" if isinstance(error, Exception) else "has left.")
        if not (clean := clean and direct.ends_well(self.engine)):
            self.routes.nccl.abort()
        self.health.leave()
        for switch in filter(None, [self._checker, self._profiler]):
            switch.close(error)
        # Other ranks may go on without this one. They need its store, and Slurm would end its host's monitor.
        needed = self.rank == 0 and self.size > 2 and self.has_subgroups and self.info.launcher != "rondel"
        if client := self._client if needed and not error and not self.engine.failure else None:
            client.lingers = True
        self.record(None)
        self.engine.close()
        self.health.close(sys.exc_info()[1])
        self.routes.close(clean)
        self._outlast_others(client) if client else self.info.close()

    def _outlast_others(self, client: MonitorClient) -> None:
        """The script goes on, but the process does not exit until the other ranks have left."""

        def wait() -> None:
            client.await_end()
            self.info.close()
            atexit.unregister(thread.join)

        if not threading.main_thread().is_alive():  # it is exiting already
            client.await_end()
            return self.info.close()
        thread = threading.Thread(target=wait, name="rondel-linger", daemon=True)
        atexit.register(thread.join)
        thread.start()


current: Job | None = None


def _narrow(info: rendezvous.JobInfo, only: list[int]) -> None:
    """Make a job of some of the launcher's ranks, numbered in the order given."""
    if len(set(only)) < len(only) or not set(only) <= set(range(info.size)):
        raise StartError(f"comm needs distinct ranks from 0 to {info.size - 1}, not {only}.")
    requested = info.exchange("comm", only)
    if info.rank not in only:
        say(f"rank {info.rank} is not in comm={only}, so it forms a job of its own.")
        only = [info.rank]
    elif others := [rank for rank in only if requested[rank] != only]:
        raise StartError(f"rank {info.rank} passed comm={only}, but {name_ranks(others)} did not.")
    hosts = [sorted(only.index(rank) for rank in host if rank in only) for host in info.hosts]
    info.hosts, info.renumbered = sorted(filter(None, hosts)), {}
    info.host_names = [info.host_names[rank] for rank in only]
    info.rank, info.size = only.index(info.rank), len(only)
    info.store.prefix += f"comm {only[0]}/"


def start(info: rendezvous.JobInfo, only: list[int] | None = None) -> Job:
    """Collective. All that follows the rendezvous."""
    try:
        if info.rank == 0 and (path := settings.profile_file()):
            page.check(path)
        threads.share(info)
        if only is not None:
            _narrow(info, only)
        return Job(info)
    except BaseException:
        info.close()
        raise


def enter(
    door: str,
    torch_store: Any = None,
    rank: int | None = None,
    size: int | None = None,
    only: list[int] | None = None,
) -> Job:
    """Collective for the first door; the second gets the same job."""
    global current
    if not current:
        current = start(rendezvous.meet(torch_store, rank, size), only)
        placement.joined = placement.Placement(current.info.launcher, current.rank, current.size)
        placement.gather, placement.gather_objects = _gather, _gather_objects
        atexit.register(_close)
    current.doors.add(door)
    return current


def _gather(value: object) -> list[object]:
    assert current
    notes = current.engine.run(current.group().call("rondel.cpu.optimize", None, note=value))
    return [notes[rank] for rank in sorted(notes)]


def _gather_objects(value: object, name: str) -> list[object]:
    assert current
    return objects.allgather(current.group(), value, name)


def leave(door: str) -> None:
    if current:
        current.doors.discard(door)
        if not current.doors:
            _close()


def _close() -> None:
    global current
    atexit.unregister(_close)
    job, current, placement.joined = current, None, None
    if job:
        job.close()


def _disown() -> None:
    # A forked child, such as a loader worker, is not a rank: it must neither call nor leave.
    atexit.unregister(_close)
    if current:
        current.engine.disown()


os.register_at_fork(after_in_child=_disown)
