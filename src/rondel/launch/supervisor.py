"""Runs a job: reaches its hosts, starts the ranks, and ends them all when one fails.

Links report from their own threads into one queue. All else happens in the calling thread, in `_until`.
"""

import contextlib
import math
import os
import queue
import shlex
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import rondel
from rondel import machine, settings
from rondel.errors import name_ranks
from rondel.launch import hosts, verdict
from rondel.launch.agent import in_thread
from rondel.launch.job import Job, LaunchError, cores, identity, passed_on, portable
from rondel.launch.link import Link
from rondel.launch.output import Output
from rondel.launch.verdict import Exit, Verdict
from rondel.store import StoreServer

_TICK_SECONDS = 0.1
# After a failure these two, and the agents' last sweep, must fit into 5 s.
_SUSPECT_SECONDS = 2.0
_KILL_SECONDS = 3.0
_SIGNAL_GRACE_SECONDS = 5.0
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Supervisor:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.signalled: int | None = None  # the signal that ended the job
        self._secret = os.urandom(32)
        self.store = StoreServer("127.0.0.1", self._secret)
        self.store.close()  # it only stops listening: agents bring the requests
        self._heartbeat = settings.heartbeat_timeout()
        self._output = Output(job)
        self._events: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._links: list[Link] = []
        self._homes: list[Link] = []  # by rank
        self._replies: dict[Link, Any] = {}
        self._lost: dict[Link, str] = {}
        self._running: set[int] = set()
        self._stopped: set[int] = set()
        self._exits: dict[int, Exit] = {}
        self._failed = False
        self._impatient = False

    def run(self) -> Verdict:
        """Returns when no process of the job is left, and the user has been told why."""
        with self._taking_signals():
            try:
                self._start(self._connect())
                result = self._watch()
            except LaunchError as error:
                result = self._interrupted() or Verdict(1, str(error))
            finally:
                self._close()
        for rank in range(len(self.job.hosts)):
            self._output.end(rank)
        if result.text:
            self._output.say(result.text, result.witness)
        return result

    # Events

    def _receive(self, link: Link, verb: str, *arguments: Any) -> None:
        """Runs in the link's thread, so that slow output holds back the ranks, not the supervisor."""
        if verb == "output":
            self._output.feed(arguments[0], arguments[1], arguments[2].encode("latin-1"))
        elif verb == "store":
            number, request = arguments
            in_thread(
                lambda: link.send("answer", number, self.store.answer(request.encode("latin-1")).decode())
            )
        else:
            if verb == "exit":
                self._output.end(arguments[0])
            self._events.put((verb, link, *arguments))

    def _handle(self, verb: str, source: Any, *arguments: Any) -> None:
        if verb == "reply":
            self._replies[source] = arguments[0]
        elif verb == "exit":
            rank, code, note = arguments
            self._running.discard(rank)
            self._exits[rank] = Exit(code, time.monotonic(), note, rank in self._stopped)
            self._failed |= code != 0
        elif verb == "lost":
            self._lost.setdefault(source, source.said() or "its agent ended")
        elif verb == "signal":
            self._on_signal(source)

    def _until(self, done: Callable[[], object], seconds: float = math.inf) -> None:
        tick = time.monotonic()
        deadline = tick + seconds
        while not done() and time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                self._handle(*self._events.get(timeout=_TICK_SECONDS))
            if time.monotonic() >= tick + _TICK_SECONDS:
                tick = time.monotonic()
                self._output.refresh()
                for link in self._links:
                    link.silence += _TICK_SECONDS
                    if link.facts and not link.local and 0 < self._heartbeat < link.silence:
                        self._lost.setdefault(link, f"it has been silent for {self._heartbeat:g} s")

    @contextlib.contextmanager
    def _taking_signals(self) -> Iterator[None]:
        numbers = [*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP]
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
            numbers.remove(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        before = {
            n: signal.signal(n, lambda number, _: self._events.put(("signal", number))) for n in numbers
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _on_signal(self, number: int) -> None:
        if number in _ENDING:
            self._impatient = self.signalled == number == signal.SIGINT
            self.signalled = self.signalled or number
        elif number == signal.SIGTSTP:
            self._be_patient(0)
            self._signal(self._running, signal.SIGSTOP)
            time.sleep(_TICK_SECONDS)  # the links' threads have yet to send that
            os.kill(os.getpid(), signal.SIGSTOP)
            self._signal(self._running, signal.SIGCONT)
            self._be_patient(self._heartbeat)
        else:
            self._signal(self._running, number, with_children=False)

    def _interrupted(self) -> Verdict | None:
        if self.signalled:
            return Verdict(
                128 + self.signalled, f"the job was ended by {signal.Signals(self.signalled).name}."
            )
        return Verdict(128 + signal.SIGPIPE) if self._output.broken else None

    # Starting

    def _gather(self, links: Collection[Link], arrived: Callable[[Link], object]) -> None:
        """Wait for one step of start-up on all `links`, or name each host that does not get there."""

        def settled() -> bool:
            return bool(self.signalled) or all(arrived(link) or link in self._lost for link in links)

        self._until(lambda: settled() or any(link in self._lost for link in links), self.job.start_timeout)
        if broken := any(link in self._lost for link in links):
            self._until(settled, 1)  # others may be failing in the same way
        missing = [link for link in links if link in self._lost or not (broken or arrived(link))]
        if missing or self.signalled:
            late = f"no answer within {self.job.start_timeout:g} s (--start-timeout allows more)"
            raise LaunchError(_unreached({link: self._lost.get(link, late) for link in missing}))

    def _ask(self, requests: Mapping[Link, tuple[Any, ...]]) -> dict[Link, Any]:
        self._replies = {}
        for link, request in requests.items():
            link.send(*request)
        self._gather(requests, lambda link: link in self._replies)
        return self._replies

    def _connect(self) -> dict[Link, dict[str, str]]:
        """Give each rank a prepared agent. Returns the variables that tell each host where rank 0 is."""
        named = {name: Link(name, self.job, self._receive) for name in dict.fromkeys(self.job.hosts)}
        self._links = list(named.values())
        self._gather(self._links, lambda link: link.facts)
        machines: dict[str, Link] = {}
        for link in self._links:
            if link.facts["version"] != rondel.__version__:
                raise LaunchError(
                    f"{link.host} has rondel {link.facts['version']} and this host has {rondel.__version__}. "
                    "Install the same version on every host."
                )
            if machines.setdefault(link.facts["identity"], link) is not link:
                link.close()
            elif self.job.verbose:
                self._output.say(f"{link.host}: {shlex.join(link.command)}")
        self._homes = [machines[named[name].facts["identity"]] for name in self.job.hosts]
        self._be_patient(self._heartbeat)

        def preparation(link: Link) -> tuple[Any, ...]:
            variables = passed_on(self.job, not link.local) | self._output.variables()
            sent = {portable(name): portable(value) for name, value in variables.items()}
            return "prepare", self._secret.hex(), portable(os.getcwd()), sent

        for link, problem in self._ask({link: preparation(link) for link in machines.values()}).items():
            if problem:
                raise LaunchError(
                    f"{link.host} {problem}. Every host needs the working directory at that path."
                )
        return self._find_master(list(machines.values()))

    def _find_master(self, links: list[Link]) -> dict[Link, dict[str, str]]:
        master = self._homes[0]
        port = self._ask({master: ("free_port",)})[master]
        return {link: {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)} for link in links}

    def _be_patient(self, seconds: float) -> None:
        for link in set(self._homes):
            link.send("patience", 0 if link.local else seconds)

    def _start(self, network: Mapping[Link, dict[str, str]]) -> None:
        command = [portable(word) for word in self.job.command]
        environment = passed_on(self.job, remote=False)
        shares: dict[Link, list[machine.Share]] = {}
        for link, slot in zip(self._homes, hosts.place([link.host for link in self._homes]), strict=True):
            if link not in shares:
                shares[link] = machine.share(link.facts["nodes"], slot.local_size, link.facts["quota"])
            cpus, threads = cores(self.job, shares[link][slot.local_rank], environment)
            if self.job.wraps_launcher:
                link.send("start", slot.rank, command, {}, None)
            else:
                link.send("start", slot.rank, command, identity(slot) | network[link] | threads, cpus)
                if self.job.verbose:
                    self._output.say(f"rank {slot.rank} on {link.host}: CPUs {cpus or 'not bound'}")
            self._running.add(slot.rank)

    # Ending

    def _signal(self, ranks: Iterable[int], number: int, with_children: bool = True) -> None:
        by_link = defaultdict(list)
        for rank in ranks:
            by_link[self._homes[rank]].append(rank)
        for link, there in by_link.items():
            link.send("signal", there, number, with_children)

    def _stop(self, ranks: set[int], number: int) -> None:
        self._signal(ranks - self._stopped, number)
        self._signal(ranks - self._stopped, signal.SIGCONT)  # a suspended rank would not see it
        self._stopped |= ranks

    def _stranded(self) -> set[int]:
        return {rank for rank in self._running if self._homes[rank] in self._lost} if self._lost else set()

    def _over(self) -> bool:
        return self._impatient or len(self._running) == len(self._stranded())

    def _cause(self) -> Any:
        return self.store.get(["cause"]).get("cause")

    def _watch(self) -> Verdict:
        self._until(lambda: not self._running or self._failed or self._stranded() or self._interrupted())
        if interrupted := self._interrupted():
            self._stop(self._running, self.signalled or signal.SIGTERM)
            self._until(self._over, _SIGNAL_GRACE_SECONDS)
            return interrupted
        deadline = time.monotonic() + _KILL_SECONDS
        cause, raised = self._cause(), self._output.raised()
        if self._failed:
            suspects = verdict.suspects(self._exits, raised, verdict.named(cause, len(self._homes)))
            self._stop(self._running - suspects, signal.SIGTERM)
            self._until(lambda: not suspects & (self._running - self._stranded()), _SUSPECT_SECONDS)
        self._stop(self._running, signal.SIGTERM)
        self._until(self._over, deadline - time.monotonic())
        if stranded := self._stranded():
            link = self._homes[min(stranded)]
            there = name_ranks(rank for rank in stranded if self._homes[rank] is link)
            return Verdict(1, f"lost {link.host}, the host of {there}: {self._lost[link]}")
        if self.job.wraps_launcher:
            return Verdict(verdict.shell_status(self._exits[0].code), self._exits[0].note)
        return verdict.judge(self._exits, self._output.raised(), cause, [link.host for link in self._homes])

    def _close(self) -> None:
        for link in self._links:
            link.close()
            if not link.facts or link in self._lost:
                link.cut()
        deadline = time.monotonic() + 6
        for link in self._links:
            # ssh or srun may not have been running yet, or its host may have gone silent.
            while not link.ended.wait(_TICK_SECONDS) and time.monotonic() < deadline:
                if not link.facts:
                    link.cut()
            link.cut()


def _unreached(reasons: Mapping[Link, str]) -> str:
    """Hosts that fail in the same words share a paragraph."""
    groups = defaultdict(list)
    for link, reason in reasons.items():
        groups[reason.replace(link.host, "\0")].append(link)
    lines = ["the job could not start."]
    for links in groups.values():
        lines.append(
            f"  {', '.join(link.host for link in links)}: " + reasons[links[0]].replace("\n", "\n    ")
        )
        if links[0].command:
            lines.append(f"    tried: {shlex.join(links[0].command)}")
    if any(not link.local for link in reasons):
        lines.append(
            "Every host needs a login that asks no questions, and this Python and rondel at the same path."
        )
    return "\n".join(lines)
