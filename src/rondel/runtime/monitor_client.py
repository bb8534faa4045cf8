"""A rank's side of the monitor: hands the job to it, reports to it, and acts on its messages."""

import atexit
import contextlib
import hashlib
import math
import os
import random
import socket
import subprocess
import sys
import threading
import time
from typing import Any

from rondel import settings
from rondel.agreement import relay
from rondel.agreement.client import MonitorClient
from rondel.bootstrap import elastic_client, placement, tree
from rondel.bootstrap.rendezvous import JobInfo
from rondel.compat import stack_dump
from rondel.errors import PeerError, brief
from rondel.health import monitor, stalls
from rondel.health.connection import Connection
from rondel.health.job_monitor import BEATS, JobConfig
from rondel.net import wire
from rondel.runtime.activity import SAMPLE_SECONDS, Activity
from rondel.runtime.engine import Engine
from rondel.system.processes import package_homes
from rondel.text.messages import say
from rondel.transport.nccl import Communicators

_NEWS_SECONDS = 1.5  # for which a rank waits to learn why another has gone, or to be heard itself
_STUCK_SECONDS = 3.0  # from a failure until a transfer that has not ended counts as one that cannot
_GPU_STUCK_SECONDS = 10.0  # from a failure until a script that has not come to a call counts as stuck
_LEAST_WARNING = 0.5
# The shell exits at once, so the monitor is no rank's child. It ignores the signals that are meant for ranks.
_DETACH = ["/bin/sh", "-c", "trap '' HUP INT TERM USR1 USR2; \"$@\" &", "sh"]
# Without `site`, for a quick start. The arguments are the directories that hold rondel and psutil.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[1], *filter(None, sys.path), sys.argv[2]; import rondel; "
    "sys.path.pop(0); from rondel.health import monitor; monitor.main()"
)

_watched: "Health | None" = None


def _forget() -> None:
    global _watched
    _watched = None


os.register_at_fork(after_in_child=_forget)


@atexit.register  # now, so that it runs after all that a job registers
def _stop_watching() -> None:
    """The thread may hold a call's tensors. Freeing one while Python ends would abort the process."""
    if _watched:
        _watched.stop()


def _warning_time() -> float:
    return max(_LEAST_WARNING, settings.stall_warning_time())


def _start_monitor() -> wire.Channel:
    ours, theirs = socket.socketpair()
    with theirs:
        command = [*_DETACH, sys.executable, "-S", "-c", _BOOT, *package_homes(), str(theirs.fileno())]
        subprocess.run(command, stdout=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True)
    return wire.Channel(ours)


def connect(info: JobInfo, with_relay: bool) -> tuple[wire.Channel, list[wire.Channel]]:
    """Collective. The first rank of each host hands its connections of the tree to the host's monitor.

    Returns this rank's channel to that, and one to its relay if the monitors are to decide on calls.
    """
    launcher_acts = info.launcher == "rondel" or settings.elastic() or info.size == 1
    # A notebook may rest, and so may a rank that `comm` has left out.
    may_rest = info.size == 1 and (info.launcher == "alone" or placement.launched().size > 1)
    times = _warning_time(), settings.stall_shutdown_time(), settings.heartbeat_timeout()
    namespace = os.stat("/proc/self/ns/pid").st_ino
    host, (links, *others) = info.host, tree.connect(info, 1 + with_relay)
    relayed = others[0] if with_relay else {}
    # No rank sends on the tree before this, so no message is half read when its socket is handed over.
    wanted = host if info.rank == host[0] else []
    processes = info.exchange("processes", [namespace, *stack_dump.register()], wanted)
    if info.rank != host[0]:
        return links[host[0]], [relayed[host[0]]] if with_relay else []
    own = []
    if with_relay and info.rank and info.rank in relay.assign(info.hosts)[0]:
        own = [relayed.pop(0)]
    elif with_relay:
        *own, relayed[info.rank] = map(wire.Channel, socket.socketpair())
    config = JobConfig(
        {
            "id": os.environ.get("SLURM_JOB_ID") or hashlib.sha256(b"id" + info.secret).hexdigest()[:6],
            "command": " ".join(sys.argv)[:200],
            "launcher": info.launcher,
            "started": time.time(),
        },
        info.host_names,
        info.hosts,
        info.rank,
        list(links),
        list(relayed),
        [[rank, *processes[rank][1:]] for rank in host if processes[rank][0] == namespace],
        *times,
        grace=None if launcher_acts else settings.grace_time(),
        check_idle=times[0] < math.inf and not may_rest,
        address=info.address,
    )
    channel = monitor.dial_agent() or _start_monitor()
    monitor.hand_over(channel, config, links, relayed)
    return channel, own


class Health:
    def __init__(self, link: wire.Channel, engine: Engine, nccl: Communicators) -> None:
        global _watched
        if _watched:
            _watched._release()
        _watched = self
        self._link, self._engine, self.activity = link, engine, Activity(engine)
        self._monitor = Connection(link, self._act, inline=True)  # only `_watch` may use `activity`
        self._tell = self._monitor.send
        self._nccl, self._gpu_failed_at = nccl, math.inf
        self._warning = _warning_time()
        self._blamed: tuple[int, str] | None = None
        self._gone: dict[int, str] = {}  # ranks that have ended without leaving, perhaps with status 0
        self._left = self._lost = self._stopped = False
        self._synced, self._news = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="rondel-health", daemon=True)
        self._thread.start()

    def blame(self, rank: int, text: str) -> None:
        """Note why communication has ended. If this rank is the cause, tell all others."""
        self._blamed = self._blamed or (rank, text)
        self._news.set()
        if rank == self._engine.rank:
            self._tell("failed", rank, text)

    def inquire(self, rank: int, text: str) -> tuple[int, str]:
        """The cause behind a lost connection to `rank`, which may only have passed on another's messages."""
        self._news.wait(_NEWS_SECONDS)
        return self._blamed or next(iter(self._gone.items()), (rank, text))

    def leave(self) -> None:
        """From now on nobody waits for this rank, and its own waits are no stall."""
        self._left = True
        self._tell("left")

    def close(self, error: BaseException | None) -> None:
        """After an `error`, the rank stays watched: only its exit will show whether the script catches it."""
        if not threading.main_thread().is_alive():
            self._at_exit()
        elif error:
            self._tell("aware")
            atexit.register(self._at_exit)
        else:
            self._release()

    def stop(self) -> None:
        self._stopped = True
        self._monitor.ask(lambda _: None)  # the reply wakes the thread
        self._thread.join(_NEWS_SECONDS)

    def _release(self) -> None:
        atexit.unregister(self._at_exit)
        _forget()
        self._tell("bye")
        self._sync()
        self._link.close()
        self._thread.join(5)

    def _at_exit(self) -> None:
        if _watched is self:
            self._report_uncaught()
            self._sync()
            with contextlib.suppress(OSError):
                os.dup(self._link.fileno())  # keeps the socket open until the process ends, not Python

    def _report_uncaught(self) -> tuple[int, str] | None:
        """If an exception has ended the main thread, have the monitor end the job. Returns the fault."""
        error = getattr(sys, "last_value", None)
        if threading.main_thread().is_alive() or hasattr(sys, "ps1") or not isinstance(error, Exception):
            return None
        echo = isinstance(error, PeerError) or (self._blamed and self._blamed[1] in str(error))
        fault = (echo and self._blamed) or (self._engine.rank, f"raised {brief(error)}")
        self._tell("fatal", *fault)
        return fault

    def _sync(self) -> None:
        """Wait until the monitor has passed everything on: a launcher may kill it once this rank ends."""
        self._synced.clear()  # first, since the monitor may hang up at any moment
        if self._thread.is_alive() and not self._lost:
            self._monitor.ask(lambda _: self._synced.set())
            self._synced.wait(_NEWS_SECONDS)

    def _watch(self) -> None:
        engine, jitter = self._engine, random.Random()
        sampled = reported = active_at = time.monotonic()
        active_interval, position = stalls.idle_interval(self._warning) / 2, -1
        aware = False
        raised, raised_at, failed_at = None, math.inf, math.inf
        beat, transfer = settings.heartbeat_timeout() / BEATS or math.inf, list[int]()
        while not self._stopped and not (self._lost and (self._left or engine.failure)):
            pause = SAMPLE_SECONDS * (0.5 + jitter.random())  # or samples could keep time with steps
            if self._lost:
                time.sleep(pause)
            elif not self._monitor.receive(pause):
                self._lost = True
                self._synced.set()
                # In shared memory the ranks can go on. A rank that uses another host's relay must not.
                verb = "failed" if isinstance(engine.log, MonitorClient) and not self._left else "gone"
                self._act(verb, engine.rank, "has lost its host's monitor process.")
            now = time.monotonic()
            waited, sampled = self.activity.sample(now - sampled), now
            if not raised and (raised := self._report_uncaught()):
                raised_at = now
            if not aware and not raised and (aware := engine.has_raised()):
                self._tell("aware")
            failed_at = min(failed_at, now) if self._blamed and engine.failure else math.inf
            if now - failed_at > _STUCK_SECONDS and self._blamed and engine.current and not (aware or raised):
                self._tell("fatal", *(raised := self._blamed))  # as in MPI_Comm_create_group, which blocks
            if self._nccl and not self._left:
                self._watch_gpu(aware or bool(raised), now)
            if self._left or engine.failure:
                continue
            if raised and now - raised_at > _NEWS_SECONDS:  # another thread keeps the process from exiting
                engine.fail(*raised)
            if now - active_at >= active_interval and (waited or position != engine.log.position()):
                active_at, position = now, engine.log.position()
                self._tell("active")
            if transfer != (transfer := self.activity.transfer(beat)):
                self._tell("transfer", transfer)
            if (gone := self.activity.awaited_among(self._gone, _NEWS_SECONDS)) is not None:
                engine.fail(gone, self._gone[gone])
            elif waited >= self._warning and now - reported >= stalls.REPORT_SECONDS:
                reported = now
                self._tell("waited", waited)

    def _watch_gpu(self, aware: bool, now: float) -> None:
        """After a failure the GPU may never finish, and a script that waits for it makes no further call.

        Aborting frees it, but leaves garbage in the tensors. That is safe only if the script has been told,
        or goes back to a commit. Any other might save that garbage, so its process ends, as under torch.
        """
        engine = self._engine
        if fault := engine.launched.sweep():
            engine.fail(*next(iter(self._gone.items()), (engine.rank, fault)))
        if not engine.failure or not (engine.launched or self._nccl.connecting):
            return
        self._gpu_failed_at = min(self._gpu_failed_at, now)
        recovers = elastic_client.is_worker() and isinstance(engine.failure, PeerError)
        if (aware or recovers) and not self._nccl.connecting:  # nothing interrupts that
            self._nccl.abort()
        elif now - self._gpu_failed_at > _GPU_STUCK_SECONDS:
            error = f"{type(engine.failure).__name__}: {engine.failure}"
            say(f"rank {engine.rank} ends, since its GPU cannot finish its calls. {error}")
            os._exit(1)

    def _act(self, verb: str, *arguments: Any) -> object:
        if verb == "status":
            return self.activity.status(*arguments)
        if verb == "failed":
            self._engine.fail(*arguments)
        else:  # gone
            self._gone.setdefault(*arguments)
            self._news.set()
        return None
