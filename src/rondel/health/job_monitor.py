"""Watches one job, from `init` to `shutdown`, on one host: dead ranks, lost hosts, stalls and hangs.

Ranks connect to their host's monitor, and the monitors to the first host's, the head, which alone reports.

    rank to monitor     left, aware (it has had the error), active (it makes calls), bye,
                        transfer MEMBERS (it has long been moving data among these; none once that is over)
    towards the head    waited SECONDS, activity idle|busy|absent, listens ADDRESS PORT, unreachable HOST
    to everybody        failed RANK TEXT (all calls fail), gone RANK TEXT (calls that need its host fail)
    between hosts       fatal RANK TEXT GRACEFUL (ranks are killed), hung, all left, beat, bye
    requests            status STACKS, ports
"""

import contextlib
import itertools
import math
import signal
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TextIO

from rondel.agreement.server import Server
from rondel.health import stalls
from rondel.health.collector import StatusCollector
from rondel.health.connection import Connection
from rondel.health.link_probe import CUT, LinkProbe
from rondel.health.peers import Peers
from rondel.net import wire
from rondel.system.processes import OomHistory, Process, describe_exit, in_thread, send_signal
from rondel.text import tables

BEATS = 6  # in one heartbeat time
_TERM_SECONDS, _KILL_SECONDS = 2.5, 1.0  # from a fault to SIGTERM, and from that to SIGKILL
_GRACEFUL = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class JobConfig(NamedTuple):
    """What a host's first rank tells the monitor."""

    facts: dict[str, Any]  # for `rondel status`
    names: list[str]  # of each rank's host
    hosts: list[list[int]]
    first: int  # the first rank of this host
    peers: list[int]  # whose sockets are passed along
    relayed: list[int]  # likewise, for agreement; none if the ranks agree in shared memory
    processes: list[list[int]]  # for each rank in the monitor's PID namespace: rank, `stack_dump.register()`
    warning: float
    shutdown: float
    heartbeat: float
    grace: float | None  # None where a launcher, or the script, deals with faults
    check_idle: bool
    address: str  # at which the other hosts reach this one


class JobMonitor:
    def __init__(
        self,
        config: JobConfig,
        channels: dict[int, wire.Channel],
        relayed: dict[int, wire.Channel],
        processes: dict[int, Process],
        stderr: TextIO,
        oom: OomHistory,
        on_hung: Callable[[float], None],
    ) -> None:
        self.config, self._channels, self._processes = config, channels, processes
        self._stderr, self._oom, self._on_hung = stderr, oom, on_hung
        self._ranks_of = {ranks[0]: ranks for ranks in config.hosts}
        links = {peer: Connection(channel, partial(self._handle, peer)) for peer, channel in channels.items()}
        self._peers = peers = Peers(links, self._ranks_of[config.first])
        dumps = {rank: arguments for rank, *arguments in config.processes}
        self.collector = StatusCollector(peers, len(config.names), processes, dumps)
        self._probe = LinkProbe(peers, config.hosts, config.heartbeat)
        self._relayed = relayed
        self._agreement = Server(config.hosts, config.names, config.first, relayed) if relayed else None
        self._gone: set[str] = set()  # the hosts of which a rank has been announced as gone
        self._aware: set[int] = set()
        self._activity = dict.fromkeys(self._ranks_of, "busy")  # by host
        self._idle_seconds = 0.0  # of the whole job
        self._failed, self._ending = threading.Lock(), threading.Lock()  # each is taken once, for good
        self._examining = threading.Lock()
        self._forwarded_at = self._reported_at = -math.inf
        self._reported = 0.0  # the length of the stall in the last report
        self._over = threading.Event()
        self.handlers: dict[str, Callable[..., object]] = {  # each takes the peer, then the arguments
            **self.collector.handlers,
            **self._probe.handlers,
            "unreachable": self._on_unreachable,
            "left": self._leave,
            "all left": lambda host: peers.left.update(self._ranks_of[host]),
            "aware": self._aware.add,
            "failed": lambda _, rank, text: self._fail(rank, text),
            "gone": self._announce_gone,
            "fatal": self._on_fatal,
            "hung": lambda _: self._end_hung_job(),
            "waited": self._on_waited,
            "activity": self._on_activity,
        }

    def _handle(self, peer: int, verb: str, *arguments: Any) -> object:
        return self.handlers[verb](peer, *arguments)

    def run(self) -> None:
        """Returns when this host's last rank has finished; on the head, when all hosts have."""
        config, peers = self.config, self._peers
        if self._agreement:
            in_thread(self._agreement.run)
        for peer in self._channels:
            in_thread(self._read, peer)
        if config.heartbeat and len(config.hosts) > 1:
            in_thread(self._repeat, config.heartbeat / BEATS, lambda _: peers.send(peers.hosts(), "beat"))
        if config.heartbeat and len(config.hosts) > 2 and config.first:
            in_thread(self._probe_links)
        if config.check_idle:
            in_thread(self._repeat, stalls.idle_interval(config.warning), self._sample_idle)
        self._over.wait()
        if self._agreement:
            self._agreement.stop()
        peers.send(peers.hosts(), "bye")
        with peers.changed:  # let them close first: closing with unread data would reset the connection
            peers.changed.wait_for(lambda: not peers.hosts(), 0.3)
        for channel in self._channels.values():
            channel.close()

    def _repeat(self, interval: float, work: Callable[[float], None]) -> None:
        while not self._over.wait(interval):
            work(interval)

    def _probe_links(self) -> None:
        with contextlib.closing(self._probe.listen(self.config.address)):
            self._repeat(self.config.heartbeat / BEATS, self._probe.check)

    def _read(self, peer: int) -> None:
        peers, link, interval = self._peers, self._peers.links[peer], None
        if peer not in peers.local and self.config.heartbeat:
            link.timeout, interval = self.config.heartbeat, self.config.heartbeat / BEATS
        link.serve(interval)
        peers.remove(peer)
        if peer in peers.local:
            if not link.said_bye:
                self._on_exit(peer)
            if peer in self._processes:
                self._processes[peer].close()
            peers.finished.add(peer)
        elif link.said_bye:
            peers.finished.update(self._ranks_of[peer])
        elif not self._over.is_set():
            self._on_lost_host(peer, silent=link.silence >= link.timeout)
        if peers.finished >= peers.local and (self.config.first or not peers.hosts()):
            self._over.set()  # `run` says bye before it closes: then a launcher may kill the monitor
        else:
            self._channels[peer].close()

    def _leave(self, rank: int) -> None:
        self._peers.left.add(rank)
        if self._peers.left >= self._peers.local:
            self._peers.send(self._peers.hosts(), "all left")

    def _on_exit(self, rank: int) -> None:
        status = self._processes[rank].exit_status() if rank in self._processes else None
        text = describe_exit(status, note := self._oom.note(status))
        if rank in self._peers.left:
            if 0 < (status or 0) < 128:  # more is a script's answer to a signal, which the others got too
                self._end_job(rank, text)
        elif status == 0 or (status is None and not note):  # an unknown status may be os._exit(0)
            text = "has exited with status 0, without finishing." if status == 0 else text
            self._announce_gone(rank, rank, text)
            self._leave(rank)
        else:
            self._fail(rank, text)
            self._end_job(rank, text, graceful=status is not None and (-status in _GRACEFUL or status > 128))

    def _on_lost_host(self, host: int, silent: bool) -> None:
        here = self.config.names[self.config.first]
        text = f"is cut off: {here} has not heard from its host for {self.config.heartbeat:g} s."
        if host in self._peers.left:
            if silent and host == 0:  # only the calls that need its sequencer fail
                self._announce_gone(host, host, f"has finished, but {text}")
                with contextlib.suppress(OSError, KeyError):  # a lone rank holds that socket itself
                    self._relayed[host].socket.shutdown(socket.SHUT_RDWR)
        elif silent:
            self._fail(host, text)
            self._end_job(host, text)
        else:  # or its ranks called os._exit(0), and a launcher killed the monitor before it could say so
            rest = ", as has all of the job on its host." if self._ranks_of[host][1:] else "."
            self._announce_gone(host, host, f"has died{rest}")

    def _on_unreachable(self, host: int, other: int) -> None:
        """On the head. A host that has finished answers no dial, and a silent one is a fault of its own."""
        config, link = self.config, self._peers.links.get(other)
        if link and link.silence < link.timeout / 2 and other not in self._peers.left:
            first, second = sorted([host, other])
            text = (
                f"{CUT} {config.names[first]}: their hosts have not reached each other for "
                f"{config.heartbeat:g} s, though both reach {config.names[0]}."
            )
            self._fail(second, text)
            self._end_job(second, text)

    def _announce_gone(self, source: int, rank: int, text: str) -> None:
        """Once for each host, or a job whose ranks all call os._exit would send size² messages."""
        if (host := self.config.names[rank]) not in self._gone:
            self._gone.add(host)
            self._peers.send([peer for peer in list(self._peers.links) if peer != source], "gone", rank, text)

    def _fail(self, rank: int, text: str) -> None:
        if self._failed.acquire(blocking=False):
            self._peers.send(list(self._peers.links), "failed", rank, text)
            if self._agreement:
                self._agreement.stop()

    def _on_fatal(self, peer: int, rank: int, text: str, graceful: bool = False) -> None:
        self._aware.discard(peer)
        self._end_job(rank, text, graceful)

    def _end_job(self, rank: int, text: str, graceful: bool = False, reported: bool = False) -> None:
        config = self.config
        if config.grace is not None and self._ending.acquire(blocking=False):
            # If the head's own host is lost, only the second host reports it.
            speaks = self._peers.head is None and (rank or config.first in list(self._ranks_of)[:2])
            if speaks and not reported:
                self._say(f"{tables.who([rank], config.names, always=True)} {text}")
            self._peers.send(self._peers.hosts(), "fatal", rank, text, graceful)
            in_thread(self._kill_ranks, config.grace if graceful else _KILL_SECONDS)

    def _end_hung_job(self) -> None:
        """Under any launcher, since no rank is in a call that could raise."""
        if self._ending.acquire(blocking=False):
            if self.config.facts["launcher"] == "rondel":
                self._on_hung(self.config.shutdown)
            self._peers.send(self._peers.hosts(), "hung")
            in_thread(self._kill_ranks, _KILL_SECONDS)

    def _kill_ranks(self, grace: float) -> None:
        """Spares those that have had the error: they end by themselves, or have chosen to go on."""
        for pause, numbers in (_TERM_SECONDS, [signal.SIGTERM, signal.SIGCONT]), (grace, [signal.SIGKILL]):
            self._over.wait(pause)
            for rank, number in itertools.product(self._peers.ranks(), numbers):
                if rank in self._processes and rank not in self._aware:
                    send_signal(self._processes[rank].pid, number)

    def _say(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # the launcher has closed the pipe, or the job is over
            self._stderr.write(f"rondel: {text}\n")

    def _on_waited(self, _: int, seconds: float) -> None:
        if (head := self._peers.head) is None:
            self._check_stall(seconds, idle=False)
        elif time.monotonic() - self._forwarded_at >= stalls.REPORT_SECONDS / 2:
            self._forwarded_at = time.monotonic()
            self._peers.send([head], "waited", seconds)

    def _on_activity(self, host: int, activity: str) -> None:
        self._activity[host], self._idle_seconds = activity, 0

    def _sample_idle(self, elapsed: float) -> None:
        peers, host = self._peers, self.config.first
        if (activity := self.collector.activity(elapsed)) != self._activity[host]:
            self._on_activity(host, activity)
            peers.send(peers.hosts() if host else [], "activity", activity)
        if host == 0 and {self._activity[each] for each in [0, *peers.hosts()]} - {"absent"} == {"idle"}:
            self._idle_seconds += elapsed
            self._check_stall(self._idle_seconds, idle=True)

    def _check_stall(self, seconds: float, idle: bool) -> None:
        config, since_report = self.config, time.monotonic() - self._reported_at
        if (
            stalls.due(seconds, since_report, self._reported, config.warning, config.shutdown)
            and not (self._failed.locked() or self._ending.locked())
            and self._examining.acquire(blocking=False)
        ):
            in_thread(self._report_stall, seconds, idle)

    def _report_stall(self, seconds: float, idle: bool) -> None:
        config, statuses = self.config, self.collector.of_job(stacks=True)
        if idle:
            report = stalls.examine_idle(statuses, config.names, seconds, config.shutdown)
        else:
            report = stalls.examine(statuses, config.names, config.warning, config.shutdown)
        if report:
            self._say(report.text)
            self._reported, self._reported_at = report.seconds, time.monotonic()
            if report.fault:
                self._end_job(*report.fault, reported=True)
                self._fail(*report.fault)
            elif report.seconds >= config.shutdown:
                self._end_hung_job()
        self._examining.release()
