"""The one daemon of each host. It has no torch, and goes on when a rank dies, is stopped, or holds the GIL.

Under `rondel run` it lives in the launcher's agent, which names its socket in RONDEL_MONITOR. Elsewhere, a
host's first rank starts runtime/monitor_main.py. Either way, each `init` hands it a job to watch, and
`rondel status` asks it about those jobs.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence

import rondel
from rondel.health import rank_status
from rondel.health.job_monitor import JobConfig, JobMonitor, Services
from rondel.net import wire
from rondel.system.processes import OomHistory, Process

VARIABLE = "RONDEL_MONITOR"


class Monitor:
    def __init__(
        self,
        read_stack: Callable[..., rank_status.Stack],
        tell_launcher: Callable[..., None] = lambda *_: None,
    ) -> None:
        threading.excepthook = _crash
        self.oom = OomHistory()
        self.children: dict[int, subprocess.Popen[bytes]] = {}  # the ranks that this process started, by pid
        self._services = Services(self.oom, read_stack, tell_launcher)
        self._jobs: list[JobMonitor] = []
        wire.UnixListener(name := rank_status.new_socket_name(), self.serve)
        self.address = f"{rondel.__version__} {name}"

    def serve(self, channel: wire.Channel) -> None:
        with contextlib.closing(channel), contextlib.suppress(OSError):
            try:
                request = dict(json.loads(channel.receive() or b""))
                config = JobConfig(*request["job"]) if "job" in request else None
            except (ValueError, TypeError):  # a malformed request
                return
            if config:
                return self._watch(config, channel)
            stacks = bool(request.get("stacks"))
            jobs = [
                {**job.config.facts, "hosts": job.config.names, "ranks": job.collector.of_job(stacks)}
                for job in list(self._jobs)
            ]
            channel.send(json.dumps({"version": rank_status.PROTOCOL, "jobs": jobs}).encode())

    def _watch(self, config: JobConfig, first: wire.Channel) -> None:
        wire.allow_connections(256 + 8 * len(config.peers))
        for _ in range(0, len(config.peers) + len(config.pidfds) + 1, wire.MAX_DESCRIPTORS):
            first.receive()
        take = first.descriptors.popleft
        channels = {peer: wire.Channel(socket.socket(fileno=take())) for peer in config.peers}
        pidfds = {pid: take() for pid in config.pidfds}
        processes = {
            rank: Process(pid, pidfds.get(pid, -1), self.children.get(pid))
            for rank, pid, *_ in config.processes
        }
        with open(take(), "w", buffering=1, errors="backslashreplace") as stderr:
            job = JobMonitor(config, {**channels, config.first: first}, processes, stderr, self._services)
            self._jobs.append(job)
            job.run()
            self._jobs.remove(job)


def _crash(fault: threading.ExceptHookArgs) -> None:
    """Ranks and the launcher notice a monitor that has ended, but not one that has lost a thread."""
    try:
        sys.excepthook(fault.exc_type, fault.exc_value or fault.exc_type(), fault.exc_traceback)
    finally:
        os._exit(1)


def dial_agent() -> wire.Channel | None:
    """The monitor in this host's agent. None without an agent of this release, user and PID namespace."""
    version, _, name = os.environ.get(VARIABLE, "").partition(" ")
    if version == rondel.__version__:
        with contextlib.suppress(OSError):  # mpirun or a container has carried the variable elsewhere
            channel = wire.dial_unix(name)
            if wire.peer(channel.socket)[0]:
                return channel
            channel.close()
    return None


def hand_over(channel: wire.Channel, config: JobConfig, descriptors: Sequence[int]) -> None:
    """Have a monitor watch a job. `descriptors`: the peers' sockets, the pidfds, then stderr for reports."""
    channel.send(json.dumps({"job": config}).encode())
    for start in range(0, len(descriptors), wire.MAX_DESCRIPTORS):
        channel.send(b"descriptors", descriptors[start : start + wire.MAX_DESCRIPTORS])
