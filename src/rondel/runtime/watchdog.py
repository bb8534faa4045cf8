"""A small process on each host, without torch. It goes on when a rank dies, is stopped, or holds the GIL.

Ranks connect to their host's watchdog, and the watchdogs to the first host's, the head, which alone reports.
A watchdog goes by the number of its host's first rank, and ends with its host's last. Messages are JSON:

    from a rank     left, aware (it has had the error), exiting, exit STATUS, done, sync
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
import queue
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from rondel import machine, survey, tables, wire
from rondel.messages import say
from rondel.runtime import stalls
from rondel.runtime.process import Process, ending
from rondel.survey import Card

REPORT_SECONDS = 0.25  # the least time between two messages that a rank still waits
_BEATS = 6  # in one heartbeat time
_RANK_SECONDS, _HOST_SECONDS = 2, 7  # to answer a survey
_TERM_SECONDS, _KILL_SECONDS = 2.5, 1.0  # after a fault, and after that
_LAST_WORDS = ("bye", "done", "exit")
_POLITE = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Plan(NamedTuple):
    facts: dict[str, Any]
    names: list[str]  # of each rank's host
    hosts: list[list[int]]
    first: int
    links: list[tuple[int, int]]  # peers and descriptors
    processes: list[tuple[int, ...]]  # each rank that can be signalled, and its Process
    warning: float
    shutdown: float
    heartbeat: float
    grace: float | None  # None where a launcher, or the script, deals with faults


def _in_thread(work: Callable[..., object], *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _crash(fault: threading.ExceptHookArgs) -> None:
    """Ranks notice a watchdog that has gone, but not one that lacks a thread."""
    try:
        sys.excepthook(fault.exc_type, fault.exc_value or fault.exc_type(), fault.exc_traceback)
    finally:
        os._exit(1)


class Watchdog:
    def __init__(self, plan: Plan, links: dict[int, wire.Channel]) -> None:
        self._plan, self._links = plan, links
        self._behind = {ranks[0]: ranks for ranks in plan.hosts}
        self._here = set(self._behind[plan.first])
        self._parent = 0 if plan.first else None
        self._processes = {rank: Process(*rest) for rank, *rest in plan.processes}
        self._left: set[int] = set()
        self._aware: set[int] = set()
        self._finished: set[int] = set()
        self._oom_kills = deque([machine.oom_kills()], 4)
        self._once: dict[str, object] = {}
        self._numbers = itertools.count()
        self._replies: dict[int, queue.SimpleQueue[Any]] = {}
        self._surveying, self._judging = threading.Lock(), threading.Lock()
        self._passed_on = self._reported = -math.inf
        self._over = threading.Event()

    def run(self) -> None:
        for peer in list(self._links):
            _in_thread(self._read, peer)
        _in_thread(self._serve_status)
        if self._plan.heartbeat and len(self._plan.hosts) > 1:
            _in_thread(self._beat)
        while not self._over.wait(5):
            self._oom_kills.append(machine.oom_kills())
        deadline = time.monotonic() + 0.3  # they close first: a message left unread here would reset the link
        while self._others() and time.monotonic() < deadline:
            time.sleep(0.002)

    def _others(self) -> list[int]:
        return [peer for peer in list(self._links) if peer not in self._here]

    def _ranks(self) -> list[int]:
        return [peer for peer in list(self._links) if peer in self._here]

    def _send(self, peers: Iterable[int], *message: Any, but: int | None = None) -> None:
        data = json.dumps(message).encode()
        for peer in peers:
            if peer != but and (link := self._links.get(peer)):
                with contextlib.suppress(OSError):  # its reader finds out
                    link.send(data)

    def _first(self, what: str) -> bool:
        return self._once.setdefault(what, mine := object()) is mine

    def _beat(self) -> None:
        while True:
            self._send(self._others(), "beat")
            time.sleep(self._plan.heartbeat / _BEATS)

    def _read(self, peer: int) -> None:
        link, near, missed = self._links[peer], peer in self._here, 0
        interval = None if near else self._plan.heartbeat / _BEATS or None
        verb = ""
        with contextlib.suppress(OSError):
            # Beats are counted, not timed, so a suspended job misses only one.
            while missed < _BEATS and verb not in _LAST_WORDS:
                message = link.receive(interval)
                missed = 0 if message else missed + 1
                if message:
                    verb, *arguments = json.loads(message)
                    self._handle(peer, verb, arguments)
        del self._links[peer]
        if peer == self._parent:
            self._parent = None
        if near:
            if verb not in _LAST_WORDS:
                self._ended(peer, self._processes[peer].status() if peer in self._processes else None)
            self._finished.add(peer)
            if self._finished >= self._here and self._first("bye"):
                self._over.set()
                self._send(self._others(), "bye")
        link.close()  # a rank waits for this before it ends, after which a launcher may kill this process
        if verb == "bye":
            self._finished.update(self._behind[peer])
        elif not near and not self._over.is_set():
            self._lost(peer, silent=missed == _BEATS)

    def _handle(self, peer: int, verb: str, arguments: list[Any]) -> None:
        if verb == "left":
            self._leave(peer)
        elif verb == "deserted":
            self._left.update(self._behind[peer])
        elif verb == "aware":
            self._aware.add(peer)
        elif verb == "sync":
            self._send([peer], "heard")
        elif verb == "exit":
            self._ended(peer, *arguments)
        elif verb == "failed":
            self._fail(*arguments)
        elif verb == "gone":
            self._send(list(self._links), verb, *arguments, but=peer)
        elif verb == "fatal":
            self._aware.discard(peer)
            self._end_job(*arguments)
        elif verb == "waited":
            self._waited(*arguments)
        elif verb == "survey":
            _in_thread(
                lambda: self._send([peer], "cards", arguments[0], [*self._collect(arguments[1]).items()])
            )
        elif verb == "status":
            _in_thread(lambda: self._send([peer], "answer", arguments[0], self._survey(arguments[1])))
        elif verb in ("cards", "answer") and (replies := self._replies.get(arguments[0])):
            replies.put((peer, arguments[1]))

    def _leave(self, rank: int) -> None:
        self._left.add(rank)
        if self._left >= self._here:
            self._send(self._others(), "deserted")

    def _ended(self, rank: int, status: int | None) -> None:
        text = ending(status, self._oom_kills[0], machine.oom_kills())
        if rank in self._left:
            if 0 < (status or 0) < 128:  # more is a script's answer to a signal, which the others have too
                self._end_job(rank, text)
        elif status == 0:
            self._send(list(self._links), "gone", rank, "has exited with status 0, without finishing.")
            self._leave(rank)
        else:
            self._fail(rank, text)
            self._end_job(rank, text, -(status or 0) in _POLITE or (status or 0) > 128)

    def _lost(self, peer: int, silent: bool) -> None:
        plan, ranks = self._plan, self._behind[peer]
        if peer in self._left:  # its ranks had finished, and a launcher has cleared up
            return
        if silent:
            text = (
                f"is cut off: {plan.names[plan.first]} has not heard from its host for {plan.heartbeat:g} s."
            )
        else:
            text = "has died" + (", as has all of the job on its host." if ranks[1:] else ".")
        self._fail(peer, text)
        self._end_job(peer, text, said=peer == 0 and plan.first != plan.hosts[1][0])  # one speaks for all

    def _fail(self, rank: int, text: str) -> None:
        if self._first("failed"):
            self._send(self._ranks() + self._others(), "failed", rank, text)

    def _end_job(self, rank: int, text: str, politely: bool = False, said: bool = False) -> None:
        if self._plan.grace is not None and self._first("fatal"):
            if not said and self._parent is None:
                self._say(f"{tables.who([rank], self._plan.names, always=True)} {text}")
            self._send(self._others(), "fatal", rank, text, politely)
            _in_thread(self._stop_ranks, self._plan.grace if politely else _KILL_SECONDS)

    def _stop_ranks(self, grace: float) -> None:
        """Spares those that have had the error: they end by themselves, or have chosen to go on."""
        for pause, numbers in (_TERM_SECONDS, [signal.SIGTERM, signal.SIGCONT]), (grace, [signal.SIGKILL]):
            time.sleep(pause)
            for rank, number in itertools.product(self._ranks(), numbers):
                if rank in self._processes and rank not in self._aware:
                    self._processes[rank].signal(number)

    def _say(self, text: str) -> None:
        with contextlib.suppress(OSError, AttributeError):  # the launcher has closed the pipe
            say(text)

    def _waited(self, seconds: float) -> None:
        plan, now = self._plan, time.monotonic()
        if self._parent is not None:
            if now - self._passed_on >= REPORT_SECONDS / 2:
                self._passed_on = now
                self._send([self._parent], "waited", seconds)
        elif (
            stalls.due(seconds, now - self._reported, plan.warning, plan.shutdown)
            and "failed" not in self._once
            and self._judging.acquire(blocking=False)
        ):
            _in_thread(self._judge)

    def _judge(self) -> None:
        plan = self._plan
        try:
            if finding := stalls.examine(self._survey(True), plan.names, plan.warning, plan.shutdown):
                self._say(finding.report)
                self._reported = time.monotonic()
                if finding.fault:
                    self._end_job(*finding.fault, said=True)
                    self._fail(*finding.fault)
        finally:
            self._judging.release()

    def _ask(self, peers: list[int], verb: str, stacks: bool, limit: float) -> Callable[[], dict[int, Any]]:
        """Returns the function that waits for the replies."""
        number, found = next(self._numbers), dict[int, Any]()
        replies = self._replies[number] = queue.SimpleQueue()
        self._send(peers, verb, number, stacks)

        def wait() -> dict[int, Any]:
            misses = 0
            while misses < limit * 10 and any(peer not in found and peer in self._links for peer in peers):
                try:
                    found.update([replies.get(timeout=0.1)])
                except queue.Empty:
                    misses += 1
            del self._replies[number]
            return found

        return wait

    def _collect(self, stacks: bool) -> dict[int, Card]:
        """The cards of this host's ranks."""
        with self._surveying:
            present = [rank for rank in self._ranks() if rank not in self._left]
            stopped = [
                rank for rank in present if rank in self._processes and self._processes[rank].stopped()
            ]
            cards = {rank: survey.blank("left") for rank in self._here}
            asked = self._ask(
                [rank for rank in present if rank not in stopped], "survey", stacks, _RANK_SECONDS
            )()
            for rank in present:
                if rank in asked:
                    cards.update(asked[rank])
                elif rank in self._links:
                    cards[rank] = survey.blank("stopped" if rank in stopped else "silent")
                    if stacks and rank in self._processes:
                        cards[rank]["stack"] = self._processes[rank].stack()
            return cards

    def _survey(self, stacks: bool) -> list[Card]:
        """The cards of all ranks."""
        head = self._parent
        if head is not None and (answers := self._ask([head], "status", stacks, _HOST_SECONDS + 2)()):
            return list(answers[head])
        others = [peer for peer in self._others() if peer != head]
        wait = self._ask(others, "survey", stacks, _HOST_SECONDS)
        found = self._collect(stacks)
        for cards in wait().values():
            found.update(cards)
        return [
            found.get(rank) or survey.blank("left" if rank in self._finished else "unreachable")
            for rank in range(len(self._plan.names))
        ]

    def _serve_status(self) -> None:
        listener = survey.listen()
        while True:
            _in_thread(self._answer, listener.accept()[0])

    def _answer(self, sock: socket.socket) -> None:
        with sock, contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if survey.same_user(sock) and (request := (link := wire.Channel(sock)).receive(5)):
                cards = self._survey(bool(json.loads(request)["stacks"]))
                answer = {"version": survey.VERSION, **self._plan.facts, "hosts": self._plan.names}
                link.send(json.dumps({**answer, "cards": cards}).encode())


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
