"""The one daemon of each host. It has no torch, and goes on when a rank dies, is stopped, or holds the GIL.

Under `rondel run` it lives in the launcher's agent, which names its socket in RONDEL_MONITOR. Elsewhere, a
host's first rank starts a process that runs `main`. Either way, each `init` hands it a job to watch, and
`rondel status` asks it about those jobs.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping

import rondel
from rondel.health import rank_status
from rondel.health.job_monitor import JobConfig, JobMonitor
from rondel.net import wire
from rondel.system import machine
from rondel.system.processes import OomHistory, Process

VARIABLE = "RONDEL_MONITOR"


class Monitor:
    def __init__(self, on_hung: Callable[[float], None] = lambda seconds: None) -> None:
        threading.excepthook = _crash
        self.oom = OomHistory()
        self.children: dict[int, subprocess.Popen[bytes]] = {}  # the ranks that this process started, by pid
        self._on_hung = on_hung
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
        def take() -> int:
            return first.descriptors.popleft() if first.receive() else -1

        wire.allow_connections(256 + 8 * len(config.peers) + 8 * len(config.hosts))
        channels = {peer: wire.Channel(socket.socket(fileno=take())) for peer in config.peers}
        channels[config.first] = first
        relayed = {peer: wire.Channel(socket.socket(fileno=take())) for peer in config.relayed}
        processes = {rank: Process(pid, take(), self.children.get(pid)) for rank, pid, *_ in config.processes}
        with open(take(), "w", buffering=1, errors="backslashreplace") as stderr:
            job = JobMonitor(config, channels, relayed, processes, stderr, self.oom, self._on_hung)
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


def hand_over(channel: wire.Channel, config: JobConfig, *trees: Mapping[int, wire.Channel]) -> None:
    """Have a monitor watch a job. It gets the links, a pidfd for each rank, and stderr for its reports."""

    def give(descriptor: int) -> None:
        channel.send(b"descriptor", [descriptor])
        os.close(descriptor)

    channel.send(json.dumps({"job": config}).encode())
    for links in trees:
        for link in links.values():
            give(link.socket.detach())
    for _, pid, *_ in config.processes:
        try:
            pidfd = machine.process_handle(pid)  # a rank may be reaped before a new monitor could open it
        except OSError:  # before Linux 5.3
            channel.send(b"")
        else:
            give(pidfd)
    give(os.dup(2) if sys.__stderr__ else os.open(os.devnull, os.O_WRONLY))


def main() -> None:
    """Watches one job. The last argument is the descriptor of a socket to the host's first rank."""
    os.chdir("/")
    Monitor().serve(wire.Channel(socket.socket(fileno=int(sys.argv[-1]))))
    os._exit(0)
