"""The processes of one attempt at a job: starting them, passing signals on, and stopping them.

Each process keeps one number, which in a fixed job is its rank.
"""

import signal
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from rondel.errors import name_ranks
from rondel.launch import blame
from rondel.launch.agent_link import AgentLink
from rondel.launch.agent_pool import AgentPool
from rondel.launch.blame import Blame, Exit
from rondel.launch.job_spec import JobSpec, cores, for_attempt, passed_on, portable
from rondel.launch.output import Output
from rondel.system import machine

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Both count from a failure. With the reapers' sweep, the job must be over within 5 s of it.
SUSPECT_SECONDS = 2.5
KILL_SECONDS = 3.0


class Attempt:
    def __init__(self, job: JobSpec, output: Output, restarts: int) -> None:
        self.job = for_attempt(job, restarts)
        self.output, self._environment = output, passed_on(job, remote=False)
        self.pool = AgentPool(self.job, output, {"exit": self._on_exit, "hung": self.on_hung})
        self.store = self.pool.store
        self.links: dict[int, AgentLink] = {}
        self.running: set[int] = set()
        self.exits: dict[int, Exit] = {}
        self.failed = False
        self.hung: Blame | None = None
        self._signalled: int | None = None
        self._stopped: set[int] = set()
        self._second_ctrl_c = False

    def cores(self, link: AgentLink, index: int, count: int) -> tuple[list[int] | None, dict[str, str]]:
        """The CPUs and the thread setting for one of `count` ranks on a host."""
        share = machine.share(link.facts["nodes"], count, link.facts["quota"])[index]
        return cores(self.job, share, self._environment)

    def start(self, number: int, link: AgentLink, variables: dict[str, str], cpus: list[int] | None) -> None:
        link.send("start", number, [portable(word) for word in self.job.command], variables, cpus)
        self.links[number] = link
        self.running.add(number)

    def _on_exit(self, number: int, code: int, note: str) -> None:
        self.running.discard(number)
        self.exits[number] = Exit(code, time.monotonic(), note, number in self._stopped)
        self.failed |= code != 0

    def on_hung(self, seconds: float) -> None:
        self.hung = Blame(1, f"the job hung: no rank has computed or printed for {seconds:g} s.")

    def on_signal(self, received: int) -> None:
        if received in ENDING:
            self._second_ctrl_c |= self._signalled == received == signal.SIGINT
            self._signalled = self._signalled or received
            self.pool.cancelled = True
        elif received == signal.SIGTSTP:
            self._signal(self.running, signal.SIGSTOP)
            self.pool.expect_beats(False)
            signal.raise_signal(signal.SIGSTOP)
            self._signal(self.running, signal.SIGCONT)
            self.pool.expect_beats(True)
        else:
            self._signal(self.running, received, with_children=False)

    def _signal(self, numbers: Iterable[int], sent: int, with_children: bool = True) -> None:
        by_link = defaultdict(list)
        for number in numbers:
            by_link[self.links[number]].append(number)
        for link, there in by_link.items():
            link.send("signal", there, sent, with_children)

    def stop(self, numbers: set[int], sent: int = signal.SIGTERM, with_children: bool = True) -> None:
        self._signal(numbers - self._stopped, sent, with_children)
        self._signal(numbers - self._stopped, signal.SIGCONT)  # a suspended rank would not see it
        self._stopped |= numbers

    def stranded(self) -> set[int]:
        """Those that were running on a host when it was lost."""
        lost = self.pool.lost
        return {number for number in self.running if self.links[number] in lost} if lost else set()

    def alive(self) -> set[int]:
        return self.running - self.stranded()

    def cause(self) -> Any:
        """What the ranks have said about whose fault it was."""
        return self.store.get(["cause"]).get("cause")

    def judge(self, numbers: Sequence[int], cause: Any) -> Blame:
        """`numbers` has each rank's process."""
        at = self.output.raised()
        exits = {rank: self.exits[number] for rank, number in enumerate(numbers) if number in self.exits}
        raised = {rank: at[number] for rank, number in enumerate(numbers) if number in at}
        found = blame.judge(exits, raised, cause, [self.links[number].host for number in numbers])
        return found if found.witness is None else replace(found, witness=numbers[found.witness])

    def await_end(self, seconds: float) -> None:
        self.pool.until(lambda: self._second_ctrl_c or not self.alive(), seconds)

    def interrupted(self) -> Blame | None:
        """Whether a signal is ending the job. Slurm sends its own to the ranks, which then say so."""
        if received := self._signalled or self.store.get(["stopping"]).get("stopping"):
            return Blame(128 + received, f"the job was ended by {signal.Signals(received).name}.", final=True)
        return Blame(128 + signal.SIGPIPE, final=True) if self.output.broken else None

    def wind_down(self, interrupted: Blame) -> Blame:
        """Give the ranks their grace time."""
        if self._signalled or self.output.broken:
            sent = self._signalled or signal.SIGTERM
            # A rank needs its loader workers to reach the commit at which it saves.
            self.stop(self.running, sent, with_children=not (self.job.durable and sent == signal.SIGTERM))
        self.await_end(self.job.grace_time)
        if self._second_ctrl_c or not (late := self.alive()):
            return interrupted
        who, limit = name_ranks(map(self.output.rank_of, late)), self.job.grace_time
        text = f"{interrupted.text} {who} did not end within {limit:g} s (--grace-time allows more)."
        return Blame(interrupted.status, text.strip(), final=True)
