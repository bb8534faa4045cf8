"""A rank's side of the health checks: it starts its host's watchdog, talks to it, and acts on its news."""

import atexit
import contextlib
import functools
import json
import os
import random
import socket
import subprocess
import sys
import threading
import time
from typing import Any, NoReturn

import rondel
from rondel import settings
from rondel.bootstrap import tree
from rondel.bootstrap.rendezvous import JobInfo
from rondel.errors import PeerError, brief
from rondel.health import monitor, process
from rondel.net import wire
from rondel.runtime.activity import SAMPLE_SECONDS, Activity
from rondel.runtime.engine import Engine

_NEWS_SECONDS = 1.5  # for which a rank waits to learn why another has gone, or to be heard itself
_LEAST_WARNING = 0.5
# The shell leaves the watchdog no rank's child, and deaf to the signals that are meant for ranks.
_DETACH = ["/bin/sh", "-c", "trap '' HUP INT TERM USR1 USR2; \"$@\" &", "sh"]
_BOOT = (
    "import sys; sys.path[:] = sys.argv[1], *filter(None, sys.path); "
    "import rondel; sys.path.pop(0); from rondel.health import monitor; monitor.main()"
)

_watched: "Health | None" = None


@functools.cache
def _announce_exits() -> None:
    """Most kernels tell only its parent how a process ended, so there os._exit(0) would look like a kill."""
    plain_exit = os._exit

    @functools.wraps(plain_exit)
    def announced_exit(status: int) -> NoReturn:
        try:
            if _watched and isinstance(status, int):
                _watched._tell_in_time("exit", status & 0xFF)
        finally:
            plain_exit(status)

    os._exit = announced_exit


def _forget() -> None:
    global _watched
    _watched = None


os.register_at_fork(after_in_child=_forget)


def _warning_time() -> float:
    return max(_LEAST_WARNING, settings.stall_warning_time())


def connect(info: JobInfo) -> wire.Channel:
    """Collective. The first rank of each host hands its branch of the tree to a watchdog, and joins that."""
    launcher_acts = info.launcher == "rondel" or settings.elastic() or info.size == 1
    times = _warning_time(), settings.stall_shutdown_time(), settings.heartbeat_timeout()
    me = process.introduce()
    branch = tree.connect(info, "health")
    processes = info.exchange("processes", me)  # nothing is sent before this, so nothing is half read
    host = next(ranks for ranks in info.hosts if info.rank in ranks)
    if info.rank != host[0]:
        return branch.links[host[0]]
    ours, theirs = socket.socketpair()
    sockets = {peer: link.socket for peer, link in branch.links.items()} | {info.rank: theirs}
    plan = monitor.Plan(
        {"command": " ".join(sys.argv)[:200], "launcher": info.launcher, "started": time.time()},
        info.host_names,
        info.hosts,
        info.rank,
        [(peer, sock.detach()) for peer, sock in sockets.items()],
        [(rank, *processes[rank][1:]) for rank in host if processes[rank][0] == me[0]],
        *times,
        None if launcher_acts else settings.grace_time(),
    )
    descriptors = [descriptor for _, descriptor in plan.links]
    home = os.path.dirname(os.path.dirname(rondel.__file__))  # in an editable install, __path__ has more
    command = [sys.executable, "-S", "-c", _BOOT, home, str(descriptors[-1])]
    try:
        subprocess.run(
            _DETACH + command, stdout=subprocess.DEVNULL, pass_fds=descriptors, start_new_session=True
        )
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    link = wire.Channel(ours)
    link.send(json.dumps(plan).encode())
    return link


class Health:
    def __init__(self, link: wire.Channel, engine: Engine) -> None:
        global _watched
        if _watched:
            _watched._release()
        _watched = self
        _announce_exits()
        self._link, self._engine, self._activity = link, engine, Activity(engine)
        self._warning = _warning_time()
        self._blamed: tuple[int, str] | None = None
        self._gone: dict[int, str] = {}  # ranks that have ended well, but without leaving
        self._left = False
        self._heard = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="rondel-health", daemon=True)
        self._thread.start()

    def blame(self, rank: int, text: str) -> None:
        """Note why communication has ended. If this rank is the cause, tell all others."""
        self._blamed = self._blamed or (rank, text)
        if rank == self._engine.rank:
            self._tell("failed", rank, text)

    def inquire(self, rank: int, text: str) -> tuple[int, str]:
        """The cause behind a lost connection to `rank`, which may only have passed on another's messages."""
        deadline = time.monotonic() + _NEWS_SECONDS
        while not (self._blamed or self._gone) and time.monotonic() < deadline:
            time.sleep(0.005)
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

    def _release(self) -> None:
        atexit.unregister(self._at_exit)
        _forget()
        self._tell_in_time("done")
        self._link.close()
        self._thread.join(5)

    def _at_exit(self) -> None:
        if _watched is self:
            self._tell_in_time(*self._last_words() or ["exiting"])
            with contextlib.suppress(OSError):
                os.dup(self._link.fileno())  # so that the watchdog sees the process end, not Python

    def _last_words(self) -> list[Any]:
        error = getattr(sys, "last_value", None)
        if threading.main_thread().is_alive() or hasattr(sys, "ps1") or not isinstance(error, Exception):
            return []
        echo = isinstance(error, PeerError) or (self._blamed and self._blamed[1] in str(error))
        return ["fatal", *((echo and self._blamed) or (self._engine.rank, f"raised {brief(error)}"))]

    def _tell(self, *message: Any) -> None:
        with contextlib.suppress(OSError):  # `_watch` reports it
            self._link.send(json.dumps(message).encode())

    def _tell_in_time(self, *message: Any) -> None:
        """Wait until it has been passed on: a launcher may kill the watchdog as soon as this rank ends."""
        if self._thread.is_alive():
            self._heard.clear()
            self._tell(*message)
            self._tell("sync")
            self._heard.wait(_NEWS_SECONDS)

    def _watch(self) -> None:
        engine, jitter = self._engine, random.Random()
        sampled = reported = time.monotonic()
        aware, last_words, lost = False, list[Any](), False
        while not (lost and (self._left or engine.failure)):
            try:
                pause = SAMPLE_SECONDS * (0.5 + jitter.random())  # or samples could keep time with steps
                if lost:
                    time.sleep(pause)
                elif message := self._link.receive(pause):
                    self._act(*json.loads(message))
            except OSError:
                lost = True
                self._heard.set()
                self._gone.setdefault(engine.rank, "has lost its host's watchdog process.")
            now = time.monotonic()
            waited, sampled = self._activity.sample(now - sampled), now
            if not last_words and (last_words := self._last_words()):  # a thread keeps the process alive
                self._tell(*last_words)
            if not aware and not last_words and (aware := engine.has_raised()):
                self._tell("aware")
            if self._left or engine.failure:
                continue
            if self._gone and waited > _NEWS_SECONDS:
                engine.fail(*next(iter(self._gone.items())))
            elif waited >= self._warning and now - reported >= monitor.REPORT_SECONDS:
                reported = now
                self._tell("waited", waited)

    def _act(self, verb: str, *arguments: Any) -> None:
        if verb == "survey":
            number, with_stack = arguments
            self._tell("cards", number, [(self._engine.rank, self._activity.status(with_stack))])
        elif verb == "failed":
            self._engine.fail(*arguments)
        elif verb == "gone":
            self._gone.setdefault(*arguments)
        else:
            self._heard.set()
