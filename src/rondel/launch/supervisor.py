"""Runs a job: starts its ranks, passes signals on, and ends them all when one fails."""

import contextlib
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from rondel import machine
from rondel.errors import name_ranks
from rondel.launch import hosts, keeper, verdict
from rondel.launch.fleet import TICK_SECONDS, Fleet
from rondel.launch.job import Job, LaunchError, cores, identity, passed_on, portable
from rondel.launch.link import Link
from rondel.launch.output import Output
from rondel.launch.verdict import Exit, Verdict

# After a failure, these and the agents' last sweep must fit into 5 s. Both count from the failure.
_SUSPECT_SECONDS = 2.5
_KILL_SECONDS = 3.0
_SIGNAL_GRACE_SECONDS = 5.0
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Supervisor:
    def __init__(self, job: Job) -> None:
        self.signalled: int | None = None  # the signal that ended the job
        self._job = job
        self._output = Output(job)
        self._fleet = Fleet(job, self._output, self._handle)
        self.store = self._fleet.store
        self._homes: list[Link] = []  # by rank
        self._running: set[int] = set()
        self._stopped: set[int] = set()
        self._exits: dict[int, Exit] = {}
        self._failed = self._impatient = False

    def run(self) -> Verdict:
        """Returns when no process of the job is left, and the user has been told why."""
        with self._taking_signals():
            try:
                agents = self._fleet.connect(self._job.hosts)
                self._homes = [agents[name] for name in self._job.hosts]
                self._start()
                result = self._watch()
            except LaunchError as error:
                result = self._interrupted() or Verdict(1, str(error))
            finally:
                self._fleet.close()
        for rank in range(len(self._job.hosts)):
            self._output.end(rank)
        if result.text:
            self._output.say(result.text, result.witness)
        return result

    def _handle(self, verb: str, *arguments: Any) -> None:
        if verb == "exit":
            rank, code, note = arguments
            self._running.discard(rank)
            self._exits[rank] = Exit(code, time.monotonic(), note, rank in self._stopped)
            self._failed |= code != 0
        elif (number := arguments[0]) in _ENDING:
            self._impatient |= self.signalled == number == signal.SIGINT
            self.signalled = self.signalled or number
            self._fleet.cancelled = True
        elif number == signal.SIGTSTP:
            self._suspend()
        else:
            self._signal(self._running, number, with_children=False)

    @contextlib.contextmanager
    def _taking_signals(self) -> Iterator[None]:
        numbers = [*keeper.PASSED_ON, signal.SIGTSTP]
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
            numbers.remove(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        before = {n: signal.signal(n, lambda number, _: self._fleet.post("signal", number)) for n in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _suspend(self) -> None:
        self._fleet.expect_beats(False)
        self._signal(self._running, signal.SIGSTOP)
        time.sleep(TICK_SECONDS)  # the links' threads have yet to send that
        signal.raise_signal(signal.SIGSTOP)
        self._signal(self._running, signal.SIGCONT)
        self._fleet.expect_beats(True)

    def _interrupted(self) -> Verdict | None:
        if self.signalled:
            name = signal.Signals(self.signalled).name
            return Verdict(128 + self.signalled, f"the job was ended by {name}.")
        return Verdict(128 + signal.SIGPIPE) if self._output.broken else None

    def _start(self) -> None:
        job, master = self._job, self._homes[0]
        command = [portable(word) for word in job.command]
        if job.mpi_ranks:
            master.send("start", 0, command, {}, None)
            self._running.add(0)
            return
        network = self._fleet.find_master(master, set(self._homes) - {master})
        environment = passed_on(job, remote=False)
        shares: dict[Link, list[machine.Share]] = {}
        for link, slot in zip(self._homes, hosts.place([link.host for link in self._homes]), strict=True):
            if link not in shares:
                shares[link] = machine.share(link.facts["nodes"], slot.local_size, link.facts["quota"])
            cpus, threads = cores(job, shares[link][slot.local_rank], environment)
            if job.verbose:
                self._output.say(f"rank {slot.rank} on {link.host}: CPUs {cpus or 'not bound'}")
            link.send("start", slot.rank, command, identity(slot) | network[link] | threads, cpus)
            self._running.add(slot.rank)

    def _signal(self, ranks: Iterable[int], number: int, with_children: bool = True) -> None:
        by_link = defaultdict(list)
        for rank in ranks:
            by_link[self._homes[rank]].append(rank)
        for link, there in by_link.items():
            link.send("signal", there, number, with_children)

    def _stop(self, ranks: set[int], number: int = signal.SIGTERM) -> None:
        self._signal(ranks - self._stopped, number)
        self._signal(ranks - self._stopped, signal.SIGCONT)  # a suspended rank would not see it
        self._stopped |= ranks

    def _stranded(self) -> set[int]:
        lost = self._fleet.lost
        return {rank for rank in self._running if self._homes[rank] in lost} if lost else set()

    def _deserters(self) -> list[int]:
        """Ranks that have ended, though others have since called `init`, which waits for every rank."""
        if not self._exits:
            return []
        calls = self.store.get([f"meetings/{rank}" for rank in range(len(self._homes))])
        most = max(calls.values(), default=0)
        return [rank for rank in self._exits if calls.get(f"meetings/{rank}", 0) < most]

    def _over(self) -> bool:
        return self._impatient or len(self._running) == len(self._stranded())

    def _watch(self) -> Verdict:
        until = self._fleet.until
        troubles = (self._stranded, self._interrupted, self._deserters)
        until(lambda: not self._running or self._failed or any(trouble() for trouble in troubles))
        if interrupted := self._interrupted():
            self._stop(self._running, self.signalled or signal.SIGTERM)
            until(self._over, _SIGNAL_GRACE_SECONDS)
            return interrupted
        deadline = time.monotonic() + _KILL_SECONDS
        cause = self.store.get(["cause"]).get("cause")  # now: stopping the ranks sets off more of them
        deserters = [] if self._failed else self._deserters()
        if self._failed:
            culprit = verdict.named(cause, len(self._homes))
            suspects = verdict.suspects(self._exits, self._output.raised(), culprit)
            self._stop(self._running - suspects)
            until(lambda: not suspects & (self._running - self._stranded()), _SUSPECT_SECONDS)
        self._stop(self._running)
        until(self._over, deadline - time.monotonic())
        if stranded := self._stranded():
            link = self._homes[min(stranded)]
            there = name_ranks(rank for rank in stranded if self._homes[rank] is link)
            return Verdict(1, f"lost {link.host}, the host of {there}: {self._fleet.lost[link]}")
        if deserters:
            who = f"rank {deserters[0]} on {self._homes[deserters[0]].host}"
            return Verdict(1, f"{who} exited with status 0 while other ranks wait for it in init().")
        if self._job.mpi_ranks:
            return Verdict(keeper.shell_status(self._exits[0].code), self._exits[0].note)
        return verdict.judge(self._exits, self._output.raised(), cause, [link.host for link in self._homes])
