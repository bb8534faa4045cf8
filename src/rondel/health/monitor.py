"""A small process on each host, without torch. It goes on when a rank dies, is stopped, or holds the GIL.

Ranks connect to their host's watchdog, and the watchdogs to the first host's, the head, which alone reports.
A watchdog goes by the number of its host's first rank, and ends with its host's last. Messages are JSON:

    from a rank     left, aware (it has had the error), exiting, exit STATUS, done, sync
    to a rank       heard (all before its sync has been passed on)
    up              waited SECONDS, cards SURVEY CARDS, status ASKER STACKS
    down            survey SURVEY STACKS, answer ASKER CARDS
    to everybody    failed RANK TEXT (calls end), gone RANK TEXT (it ended well, without leaving)
    between hosts   fatal RANK TEXT POLITELY (processes end), deserted (its ranks have left), beat, bye
"""

import contextlib
import itertools
import json
import math
import os
import signal
import socket
import sys
import threading
import time
from collections import deque
from typing import Any, NamedTuple

from rondel.health import stalls
from rondel.health.peers import Peers, in_thread
from rondel.health.process import Process, ending
from rondel.health.surveyor import Surveyor
from rondel.net import wire
from rondel.system import machine
from rondel.text import tables
from rondel.text.messages import say

REPORT_SECONDS = 0.25  # the least time between two messages that a rank still waits
_BEATS = 6  # in one heartbeat time
_TERM_SECONDS, _KILL_SECONDS = 2.5, 1.0  # after a fault, and after that
_LAST_WORDS = ("bye", "done", "exit")
_POLITE = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Plan(NamedTuple):
    facts: dict[str, Any]  # for `rondel status`
    names: list[str]  # of each rank's host
    hosts: list[list[int]]
    first: int  # the first rank of this host
    links: list[tuple[int, int]]  # peers and descriptors
    processes: list[tuple[int, ...]]  # each rank that can be signalled, and its Process
    warning: float
    shutdown: float
    heartbeat: float
    grace: float | None  # None where a launcher, or the script, deals with faults


def _crash(fault: threading.ExceptHookArgs) -> None:
    """Ranks notice a watchdog that has gone, but not one that lacks a thread."""
    try:
        sys.excepthook(fault.exc_type, fault.exc_value or fault.exc_type(), fault.exc_traceback)
    finally:
        os._exit(1)


class Watchdog:
    def __init__(self, plan: Plan, links: dict[int, wire.Channel]) -> None:
        self._plan = plan
        self._behind = {ranks[0]: ranks for ranks in plan.hosts}
        self._peers = Peers(links, self._behind[plan.first])
        self._processes = {rank: Process(*rest) for rank, *rest in plan.processes}
        self._surveyor = Surveyor(self._peers, self._processes, plan.names)
        self._aware: set[int] = set()
        self._oom_kills = deque([machine.oom_kills()], 4)  # one every five seconds
        self._once: dict[str, object] = {}
        self._judging = threading.Lock()
        self._passed_on = self._reported_at = -math.inf
        self._reported = 0.0  # the longest wait in the last report
        self._over = threading.Event()

    def run(self) -> None:
        for peer in list(self._peers.links):
            in_thread(self._read, peer)
        in_thread(self._surveyor.serve, self._plan.facts)
        if self._plan.heartbeat and len(self._plan.hosts) > 1:
            in_thread(self._beat)
        while not self._over.wait(5):
            self._oom_kills.append(machine.oom_kills())
        deadline = time.monotonic() + 0.3  # they close first: a message left unread here would reset the link
        while self._peers.hosts() and time.monotonic() < deadline:
            time.sleep(0.002)

    def _first(self, what: str) -> bool:
        """True for one caller only, whatever its thread."""
        return self._once.setdefault(what, mine := object()) is mine

    def _beat(self) -> None:
        while True:
            self._peers.send(self._peers.hosts(), "beat")
            time.sleep(self._plan.heartbeat / _BEATS)

    def _read(self, peer: int) -> None:
        peers = self._peers
        link, near = peers.links[peer], peer in peers.here
        interval = None if near else self._plan.heartbeat / _BEATS or None
        verb, missed = "", 0
        with contextlib.suppress(OSError):
            # Beats are counted, not timed, so a suspended job misses only one.
            while missed < _BEATS and verb not in _LAST_WORDS:
                message = link.receive(interval)
                missed = 0 if message else missed + 1
                if message:
                    verb, *arguments = json.loads(message)
                    self._handle(peer, verb, arguments)
        del peers.links[peer]
        if peer == peers.head:
            peers.head = None
        if near:
            if verb not in _LAST_WORDS:
                self._ended(peer, self._processes[peer].status() if peer in self._processes else None)
            peers.finished.add(peer)
            if peers.finished >= peers.here and self._first("bye"):
                self._over.set()
                peers.send(peers.hosts(), "bye")
        link.close()  # a rank waits for this before it ends, after which a launcher may kill this process
        if verb == "bye":
            peers.finished.update(self._behind[peer])
        elif not near and not self._over.is_set():
            self._lost(peer, silent=missed == _BEATS)

    def _handle(self, peer: int, verb: str, arguments: list[Any]) -> None:
        if verb == "left":
            self._leave(peer)
        elif verb == "deserted":
            self._peers.left.update(self._behind[peer])
        elif verb == "aware":
            self._aware.add(peer)
        elif verb == "sync":
            self._peers.send([peer], "heard")
        elif verb == "exit":
            self._ended(peer, *arguments)
        elif verb == "failed":
            self._fail(*arguments)
        elif verb == "gone":
            self._peers.send([each for each in list(self._peers.links) if each != peer], verb, *arguments)
        elif verb == "fatal":
            self._aware.discard(peer)
            self._end_job(*arguments)
        elif verb == "waited":
            self._waited(*arguments)
        elif verb in ("survey", "cards", "status", "answer"):
            self._surveyor.handle(peer, verb, *arguments)

    def _leave(self, rank: int) -> None:
        self._peers.left.add(rank)
        if self._peers.left >= self._peers.here:
            self._peers.send(self._peers.hosts(), "deserted")

    def _ended(self, rank: int, status: int | None) -> None:
        text = ending(status, self._oom_kills[0], machine.oom_kills())
        if rank in self._peers.left:
            if 0 < (status or 0) < 128:  # more is a script's answer to a signal, which the others have too
                self._end_job(rank, text)
        elif status == 0:
            text = "has exited with status 0, without finishing."
            self._peers.send(list(self._peers.links), "gone", rank, text)
            self._leave(rank)
        else:
            self._fail(rank, text)
            self._end_job(rank, text, politely=status is not None and (-status in _POLITE or status > 128))

    def _lost(self, peer: int, silent: bool) -> None:
        plan, ranks = self._plan, self._behind[peer]
        if peer in self._peers.left:  # its ranks had finished, and a launcher has cleared up
            return
        if silent:
            here = plan.names[plan.first]
            text = f"is cut off: {here} has not heard from its host for {plan.heartbeat:g} s."
        else:
            text = "has died" + (", as has all of the job on its host." if ranks[1:] else ".")
        self._fail(peer, text)
        self._end_job(peer, text, said=peer == 0 and plan.first != plan.hosts[1][0])  # one speaks for all

    def _fail(self, rank: int, text: str) -> None:
        if self._first("failed"):
            self._peers.send(self._peers.ranks() + self._peers.hosts(), "failed", rank, text)

    def _end_job(self, rank: int, text: str, politely: bool = False, said: bool = False) -> None:
        if self._plan.grace is not None and self._first("fatal"):
            if not said and self._peers.head is None:
                self._say(f"{tables.who([rank], self._plan.names, always=True)} {text}")
            self._peers.send(self._peers.hosts(), "fatal", rank, text, politely)
            in_thread(self._stop_ranks, self._plan.grace if politely else _KILL_SECONDS)

    def _stop_ranks(self, grace: float) -> None:
        """Spares those that have had the error: they end by themselves, or have chosen to go on."""
        for pause, numbers in (_TERM_SECONDS, [signal.SIGTERM, signal.SIGCONT]), (grace, [signal.SIGKILL]):
            time.sleep(pause)
            for rank, number in itertools.product(self._peers.ranks(), numbers):
                if rank in self._processes and rank not in self._aware:
                    self._processes[rank].signal(number)

    def _say(self, text: str) -> None:
        with contextlib.suppress(OSError, AttributeError):  # the launcher has closed the pipe
            say(text)

    def _waited(self, seconds: float) -> None:
        plan, now = self._plan, time.monotonic()
        if self._peers.head is not None:
            if now - self._passed_on >= REPORT_SECONDS / 2:
                self._passed_on = now
                self._peers.send([self._peers.head], "waited", seconds)
        elif (
            stalls.due(seconds, now - self._reported_at, self._reported, plan.warning, plan.shutdown)
            and "failed" not in self._once
            and self._judging.acquire(blocking=False)
        ):
            in_thread(self._judge)

    def _judge(self) -> None:
        plan = self._plan
        try:
            if finding := stalls.examine(self._surveyor.cards(True), plan.names, plan.warning, plan.shutdown):
                self._say(finding.report)
                self._reported, self._reported_at = finding.seconds, time.monotonic()
                if finding.fault:
                    self._end_job(*finding.fault, said=True)
                    self._fail(*finding.fault)
        finally:
            self._judging.release()


def main() -> None:
    """The last argument is the descriptor of the link to the first rank, which sends the plan."""
    os.chdir("/")
    threading.excepthook = _crash
    first = wire.Channel(socket.socket(fileno=int(sys.argv[-1])))
    with contextlib.suppress(ConnectionError):
        plan = Plan(*json.loads(first.receive() or b""))
        links = {
            peer: wire.Channel(socket.socket(fileno=fd)) for peer, fd in plan.links if peer != plan.first
        }
        Watchdog(plan, {**links, plan.first: first}).run()
    os._exit(0)
