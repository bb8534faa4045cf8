"""One attempt at an elastic job: workers come and go, and each round gives ranks to those that are there.

A worker's `init` asks for a rank through the store (see bootstrap/elastic_client.py). A round begins when
every worker of the last one asks. New workers start beside the running round, which is told to reset only
once they ask. If the state is sharded, there is no second round: the job starts again, from its checkpoint.
"""

import math
import signal
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rondel import settings
from rondel.launch import blame, discovery, hosts
from rondel.launch.agent_link import AgentLink
from rondel.launch.attempt import KILL_SECONDS, Attempt
from rondel.launch.blame import Blame
from rondel.launch.discovery import Blacklist, Discovery, Place
from rondel.launch.job_spec import Elastic, LaunchError, identity


@dataclass(eq=False)
class Worker:
    number: int
    place: Place
    machine: str
    started: float = 0
    local_rank: int = -1  # never changes, since the script may have chosen a GPU by it
    answers: int = 0  # how many of its requests for a rank have been answered
    asks: bool = False  # it waits in `init` for a rank
    trained: bool = False  # it holds the job's state


@dataclass
class History:
    """What is left of the attempts that have ended because a sharded job's ranks changed."""

    blacklist: Blacklist
    resets: int = 0


_START_AGAIN = Blame(1, "the state is sharded, so all workers start again from its last checkpoint.")


def in_rank_order(workers: Sequence[Worker]) -> list[Worker]:
    """Older hosts first, and each host by slot, so that local ranks stay true. Rank 0 must hold the state."""
    machines: dict[str, list[Worker]] = {}
    for worker in sorted(workers, key=lambda each: each.number):
        machines.setdefault(worker.machine, []).append(worker)
    groups = [sorted(group, key=lambda each: each.place[1]) for group in machines.values()]
    ordered = [worker for group in sorted(groups, key=lambda each: not each[0].trained) for worker in group]
    first = next((worker for worker in ordered if worker.trained), ordered[0])
    return [first, *(worker for worker in ordered if worker is not first)]


def must_start_again(result: Blame) -> bool:
    return result is _START_AGAIN


def run(attempt: Attempt, history: History) -> Blame:
    assert attempt.job.elastic
    found = Discovery(attempt.job.elastic, attempt.output.say)
    try:
        rounds = _Rounds(attempt, attempt.job.elastic, found, history)
        while not (interrupted := attempt.interrupted()):
            if result := attempt.hung or rounds.advance(time.monotonic()):
                if must_start_again(result):  # the workers have been dismissed
                    attempt.await_end(KILL_SECONDS)
                attempt.stop(attempt.running)
                attempt.await_end(KILL_SECONDS)
                return result
            attempt.pool.wait()
        return attempt.wind_down(interrupted)
    finally:
        found.close()


class _Rounds:
    def __init__(self, attempt: Attempt, rules: Elastic, found: Discovery, history: History) -> None:
        self._attempt, self._rules, self._found, self._say = attempt, rules, found, attempt.output.say
        self._history, self._blacklist = history, history.blacklist
        self._links: dict[str, AgentLink] = {}
        self._workers: list[Worker] = []  # those that count; not the failed, finished or dismissed
        self._members: list[Worker] = []  # of the last round, by rank, also those that have ended since
        self._round = 0
        self._finished, self._begun = False, bool(history.resets)
        self._loss: Blame | None = None  # a failure in this round that no member's exit shows
        self._since: dict[str, float] = {}

    def advance(self, now: float) -> Blame | None:
        """Act on all that has happened. Returns the result once the job is over."""
        if self._found.problem:
            raise LaunchError(self._found.problem)
        self._note_endings(now)
        asks = self._attempt.store.get([f"asks/{each.number}/{each.answers}" for each in self._workers])
        for worker in self._workers:
            if (trained := asks.get(f"asks/{worker.number}/{worker.answers}")) is not None:
                worker.asks, worker.trained = True, worker.trained or trained
        self._end_laggards(now)
        self._avoid_cut_link(now)
        if self._finished:
            return self._finish()
        wanted = self._wanted(now)
        unwanted = [each for each in self._workers if each.place not in wanted]
        for worker in (dismissed := [each for each in unwanted if each.asks or each not in self._members]):
            self._dismiss(worker)
        if self._round and set(self._members).isdisjoint(self._workers):
            if dismissed and self._sharded():
                return self._start_again()
            return self._failure("no worker that holds the job's state is left.")
        least = self._rules.least if self._begun else self._rules.first
        if len(wanted) < least and (short := self._shortage(len(wanted), least, now)):
            return short
        if len(wanted) >= least:
            self._since.pop("shortage", None)
            self._begun = True
        connecting = self._begun and self._recruit(wanted, now)
        if not all(worker.asks for worker in self._workers if worker in self._members or not self._round):
            self._announce(wanted)
        elif self._sharded():
            return self._start_again()
        elif sum(worker.asks for worker in self._workers) >= least and (self._round or not connecting):
            return self._next_round()
        return None

    def _sharded(self) -> bool:
        return bool(self._attempt.store.get(["sharded"]))

    def _wanted(self, now: float) -> list[Place]:
        taken = {worker.place for worker in self._workers}
        listed = self._found.hosts or []
        return discovery.choose(listed, lambda at: self._blacklist.bars(at, now), taken, self._rules.most)

    def _waited(self, what: str, now: float) -> float:
        return now - self._since.setdefault(what, now)

    def _name(self, worker: Worker) -> str:
        if worker in self._members:
            return f"rank {self._members.index(worker)} on {worker.place[0]}"
        return f"a new worker on {worker.place[0]}"

    def _exclude(self, host: str, slot: int | None, now: float, news: str) -> None:
        if all(listed.name != host for listed in self._found.hosts or ()):  # discovery has dropped it
            return self._say(news)
        seconds = self._blacklist.add(host, slot, now)
        what = "The host" if slot is None else "Its slot"
        self._say(
            f"{news}\n{what} is left out {f'for {seconds:.0f} s' if seconds < math.inf else 'from now on'}."
        )

    def _remove(self, worker: Worker) -> None:
        self._workers.remove(worker)
        if worker in self._members:
            self._attempt.store.abandon(f"{self._round}/")  # the others may still be in init()

    def _note_endings(self, now: float) -> None:
        attempt = self._attempt
        for name, link in [each for each in self._links.items() if each[1] in attempt.pool.lost]:
            news = f"lost {name}: {attempt.pool.lost[link]}"
            if not link.facts:
                news = attempt.pool.unreached("a host cannot be reached.", [link])
            self._exclude(name, None, now, news)
            attempt.pool.release(self._links.pop(name))
            for worker in [each for each in self._workers if each.place[0] == name]:
                self._loss = self._loss or (Blame(1, news) if worker in self._members else None)
                self._remove(worker)
        for worker in [each for each in self._workers if each.number in attempt.exits]:
            end = attempt.exits[worker.number]
            if end.code or (self._round and worker not in self._members):
                failure = blame.of_exit(self._name(worker), end, worker.number)
                self._exclude(*worker.place, now, failure.text)
                self._loss = self._loss or (None if self._round else failure)
            else:
                self._finished = True
            self._remove(worker)

    def _end_laggards(self, now: float) -> None:
        """A stopped or stuck worker never asks for the next round, so it would hold up all others."""
        cause = self._attempt.cause()
        culprit = blame.named(cause, len(self._members))
        resetting = any(worker.asks for worker in self._members if worker in self._workers)
        waited = self._waited("reset", now) if resetting else 0
        limit = float(self._attempt.job.variables.get("HOROVOD_START_TIMEOUT", settings.start_timeout()))
        short = sum(each in self._members for each in self._workers) < self._rules.least
        for worker in [each for each in self._workers if not each.asks and not self._finished]:
            if worker not in self._members:
                expected = any(each.asks and (short or each not in self._members) for each in self._workers)
                late = expected and now - worker.started > limit
                what = "come to train" if self._round else "call init()"
                why = f"did not {what} within {limit:g} s (--start-timeout allows more)."
            elif culprit is not None and worker is self._members[culprit]:
                late, why = waited > KILL_SECONDS, f"held up the job.\n{blame.accusation(cause)}"
            else:
                late = waited > self._rules.timeout
                why = f"did not come to a reset within {self._rules.timeout:g} s (--elastic-timeout)."
            if late:
                self._exclude(*worker.place, now, f"{self._name(worker)} was killed, because it {why}")
                self._attempt.stop({worker.number}, signal.SIGKILL)
                self._remove(worker)

    def _avoid_cut_link(self, now: float) -> None:
        """Leave out one of its two hosts, if the job can do without. With both, init() would most likely
        fail, unless another network joins them."""
        cause = self._attempt.cause()
        rank = blame.named(cause, len(self._members))
        if rank is not None and blame.is_cut_link(cause) and "cut" not in self._since:
            self._since["cut"], host = now, self._members[rank].place[0]
            if (
                self._rules.script
                or sum(each.place[0] != host for each in self._workers) >= self._rules.least
            ):
                self._exclude(host, None, now, f"rank {rank} on {host} {cause['text']}")

    def _answer(self, worker: Worker, answer: list[int] | None) -> None:
        self._attempt.store.set(f"answers/{worker.number}/{worker.answers}", answer)
        worker.answers, worker.asks = worker.answers + 1, False

    def _dismiss(self, worker: Worker) -> None:
        if worker in self._members:
            self._answer(worker, None)  # it exits by itself
        else:
            self._attempt.stop({worker.number}, signal.SIGKILL)
        self._workers.remove(worker)

    def _finish(self) -> Blame | None:
        """One worker has ended well, so there are no more rounds."""
        if not self._round and any(worker.asks for worker in self._workers):
            return Blame(1, "a worker exited with status 0 while others wait for it in init().")
        for worker in [each for each in self._workers if each.asks or each not in self._members]:
            if worker in self._members:
                self._say(
                    f"{self._name(worker)} stops early: it needs a reset, but another rank has finished."
                )
            if self._round:
                self._dismiss(worker)
        ending = {worker.number for worker in self._members} & self._attempt.alive()
        return None if self._workers or ending else self._blame()

    def _blame(self) -> Blame:
        numbers = [worker.number for worker in self._members]
        return self._loss or self._attempt.judge(numbers, self._attempt.cause())

    def _failure(self, why: str) -> Blame:
        first = self._blame()
        return Blame(first.status or 1, f"the job cannot go on: {why}\n{first.text}".strip(), first.witness)

    def _shortage(self, count: int, least: int, now: float) -> Blame | None:
        lack = f"{count} of the {least} slots that it needs are there"
        if not (self._rules.script or self._rules.cooldown):
            return self._failure(f"{lack}.")
        if self._found.hosts is not None and "shortage" not in self._since:
            self._say(f"the job waits for up to {self._rules.timeout:g} s: {lack}.")
        if self._found.hosts is not None and self._waited("shortage", now) > self._rules.timeout:
            return self._failure(f"after {self._rules.timeout:g} s, {lack} (--elastic-timeout allows more).")
        return None

    def _recruit(self, wanted: list[Place], now: float) -> bool:
        """Reach hosts, and start workers in free slots. Returns whether some host has yet to answer."""
        attempt, names = self._attempt, dict.fromkeys(name for name, _ in wanted)
        in_use = {attempt.links[number] for number in attempt.running}
        for name in [name for name, link in self._links.items() if name not in names and link not in in_use]:
            attempt.pool.release(self._links.pop(name))
        self._links |= {name: attempt.pool.open(name) for name in names if name not in self._links}
        ready = [place for place in wanted if self._links[place[0]].facts]
        if self._sharded():  # a new worker would have to set up alone, with the whole model
            if set(ready) - {worker.place for worker in self._workers}:
                attempt.store.set(f"{self._round}/notice", {"added": True})
        elif self._round or ready == wanted:  # the first workers start together, so WORLD_SIZE is right
            self._start(ready, now)
        return ready != wanted

    def _start(self, places: list[Place], now: float) -> None:
        attempt, taken = self._attempt, {worker.place for worker in self._workers}
        new = [
            Worker(number, place, self._links[place[0]].facts["identity"], now)
            for number, place in enumerate((each for each in places if each not in taken), len(attempt.links))
        ]
        if not new:
            return
        self._workers += new
        order = in_rank_order(self._workers)
        for worker, slot in zip(order, hosts.place([each.machine for each in order]), strict=True):
            if worker in new:
                link = self._links[worker.place[0]]
                used = {each.local_rank for each in order if each.machine == worker.machine}
                worker.local_rank = min(set(range(len(used) + 1)) - used)
                slot = slot._replace(hostname=link.host, local_rank=worker.local_rank)
                variables = identity(slot) | attempt.cores(link, 0, slot.local_size)[1]
                attempt.output.show_as(worker.number, slot.rank)
                attempt.start(worker.number, link, variables | {"RONDEL_WORKER": str(worker.number)}, None)

    def _announce(self, wanted: list[Place]) -> None:
        """Have the running round reset at its next commit, if there is a change to take in."""
        new = [worker for worker in self._workers if worker not in self._members]
        added = bool(new) and all(worker.asks for worker in new)
        if self._round and (added or any(worker.place not in wanted for worker in self._workers)):
            self._attempt.store.set(f"{self._round}/notice", {"added": bool(new)})

    def _count_reset(self) -> Blame | None:
        if self._history.resets == self._rules.reset_limit:
            return self._failure(f"it needs another reset, but --reset-limit is {self._rules.reset_limit}.")
        self._history.resets += 1
        return None

    def _start_again(self) -> Blame:
        if failure := self._count_reset():
            return failure
        for worker in list(self._workers):
            self._dismiss(worker)
        return _START_AGAIN

    def _next_round(self) -> Blame | None:
        if self._round and (failure := self._count_reset()):
            return failure
        if self._round and not any(worker.trained for worker in self._workers):
            return self._failure("no worker that holds the job's state is left.")
        self._members, self._loss = in_rank_order([each for each in self._workers if each.asks]), None
        self._round += 1
        self._since.clear()
        self._attempt.store.discard("cause")
        self._attempt.store.set("members", [worker.number for worker in self._members])
        if self._history.resets:
            counts = Counter(worker.place[0] for worker in self._members)
            listed = ", ".join(f"{name}:{count}" for name, count in counts.items())
            self._say(f"reset {self._history.resets}: going on with {listed}.")
        for rank, worker in enumerate(self._members):
            worker.trained |= self._round == 1
            self._attempt.output.show_as(worker.number, rank)
            self._answer(worker, [self._round, rank, len(self._members)])
        return None
