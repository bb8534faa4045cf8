"""Turns the log into verdicts. It is pure, so all ranks reach the same verdicts in the same order."""

import itertools
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from rondel.runtime import events
from rondel.runtime.events import JOIN, Event, Key, Spec


@dataclass(slots=True, eq=False)
class Request:
    key: Key
    spec: Spec
    note: Any
    optional: bool
    serial: int  # among the calls of its rank
    arrival: int  # among all calls
    token: Any  # whatever the caller fed along with it
    line: str = ""  # known once the rank waits for it
    alone: bool = False  # no other thread of its rank may make a call


class Outcome(Enum):
    RUN = "all members made the call, or stand in for it since they have joined"
    MISMATCH = "they made it with different arguments"
    DROPPED = "it was cancelled, or was an offer that cannot be met"
    DEADLOCK = "these ranks wait for each other"
    ORPHANED = "a member has left"


class Verdict(NamedTuple):
    outcome: Outcome
    requests: dict[int, Request]  # by rank, in the order of arrival


class Matcher:
    def __init__(self, ranks: Sequence[int]) -> None:
        self._ranks = ranks
        self.open: dict[Key, dict[int, deque[Request]]] = {}
        self.waiting: dict[int, Request] = {}
        self.left: dict[int, str] = {}
        self._posts: Counter[int] = Counter()
        self._arrivals = itertools.count()
        self._any_source: dict[str, Key] = {}  # open RECV_ANY keys, by the name space of their sends
        self._cycle: dict[int, Request] = {}

    def members(self, key: Key) -> Sequence[int]:
        return key[0] or self._ranks

    def missing(self, rank: int, request: Request) -> list[int]:
        """The ranks that `request` still needs."""
        queues = self.open[request.key]
        turn = queues[rank].index(request)
        joined = self._joined(request.key)
        return [r for r in self.members(request.key) if len(queues.get(r, ())) <= turn and r not in joined]

    def leaver(self, key: Key) -> int | None:
        """The first member to have left."""
        return next((rank for rank in self.left if rank in self.members(key)), None)

    def cycle(self) -> dict[int, Request]:
        """Ranks that wait for each other now, although another thread of theirs might yet end that."""
        if any(self.waiting.get(rank) is not request for rank, request in self._cycle.items()):
            self._cycle = {}
        return self._cycle

    def forget(self, key: Key) -> None:
        for rank, queue in list(self.open.get(key, {}).items()):
            for request in list(queue):
                self._close(Outcome.DROPPED, {rank: request})

    def feed(self, rank: int, event: Event, token: Any = None) -> list[Verdict]:
        if rank in self.left:
            return []
        self.waiting.pop(rank, None)
        if event.kind in events.CALLS:
            self._posts[rank] += 1
            optional, arrival = event.kind == events.OFFER, next(self._arrivals)
            request = Request(event.key, event.spec, event.note, optional, self._posts[rank], arrival, token)
            self.open.setdefault(event.key, {}).setdefault(rank, deque()).append(request)
            if event.kind == events.RECV_ANY:
                self._any_source[event.key[1].removesuffix(events.ANY_SOURCE)] = event.key
            return self._settle(list(self.open) if event.key == JOIN else [event.key])
        if event.kind == events.WAIT and (found := self._find(rank, event.key, event.note[0])):
            _, found.alone, found.line = event.note
            self.waiting[rank] = found
            return self._break_deadlock()
        if event.kind == events.CANCEL and (found := self._find(rank, event.key, event.note)):
            return [self._close(Outcome.DROPPED, {rank: found})]
        if event.kind == events.LEAVE:
            self.left[rank] = event.note
            return self._settle(list(self.open))
        return []

    def _joined(self, key: Key) -> Collection[int]:
        return () if key == JOIN else self.open.get(JOIN, ())

    def _find(self, rank: int, key: Key, calls_since: int) -> Request | None:
        serial = self._posts[rank] - calls_since
        return next((r for r in self.open.get(key, {}).get(rank, ()) if r.serial == serial), None)

    def _settle(self, keys: list[Key]) -> list[Verdict]:
        verdicts = []
        for key in sorted(keys, key=JOIN.__eq__):  # the last rank to join stands in before the join ends
            members, joined = self.members(key), self._joined(key)
            orphaned = bool(self.left) and self.leaver(key) is not None
            if key[1].endswith(events.ANY_SOURCE):
                present = set(members) - self.left.keys()
                orphaned, joined = len(present) < 2 or present.isdisjoint(self.open.get(key, ())), ()
            while queues := self.open.get(key):
                standing_in = sum(rank in members and rank not in queues for rank in joined)
                if not orphaned and len(queues) + standing_in < len(members):
                    break
                requests = {rank: queue[0] for rank, queue in queues.items()}
                first = next(iter(requests.values()))
                if not orphaned and all(request.spec == first.spec for request in requests.values()):
                    outcome = Outcome.RUN
                elif first.optional:
                    outcome = Outcome.DROPPED
                else:
                    outcome = Outcome.ORPHANED if orphaned else Outcome.MISMATCH
                verdicts.append(self._close(outcome, requests))
        return verdicts + self._assign_senders() if self._any_source else verdicts

    def _assign_senders(self) -> list[Verdict]:
        """Make the oldest RECV_ANY a recv from the rank that has waited longest to send."""
        for space, wildcard in self._any_source.items():
            ((receiver, recvs),) = self.open[wildcard].items()
            pairs = [
                queues for key, queues in self.open.items() if key[1] == space and receiver not in queues
            ]
            if sends := [queue[0] for queues in pairs for queue in queues.values()]:
                send, recv = min(sends, key=lambda request: request.arrival), recvs[0]
                self._close(Outcome.DROPPED, {receiver: recv})
                recv.key, self.open[send.key][receiver] = send.key, deque([recv])
                return self._settle([send.key])
        return []

    def _close(self, outcome: Outcome, requests: dict[int, Request]) -> Verdict:
        for rank, request in requests.items():
            queues = self.open[request.key]
            queues[rank].remove(request)
            if not queues[rank]:
                del queues[rank]
            if not queues:
                del self.open[request.key]
                if (
                    self._any_source.get(space := request.key[1].removesuffix(events.ANY_SOURCE))
                    == request.key
                ):
                    del self._any_source[space]
            if self.waiting.get(rank) is request:
                del self.waiting[rank]
        return Verdict(outcome, requests)

    def _stuck(self, waiting: dict[int, Request]) -> dict[int, Request]:
        """The largest set of ranks in which each waits for another."""
        if len({request.key for request in waiting.values()}) < 2:
            return {}
        needs = {
            rank: set(self.missing(rank, request))
            for rank, request in waiting.items()
            if not request.key[1].endswith(events.ANY_SOURCE)  # it needs only one of them
        }
        while free := [rank for rank, missing in needs.items() if missing.isdisjoint(needs)]:
            for rank in free:
                del needs[rank]
        return {rank: waiting[rank] for rank in needs}

    def _break_deadlock(self) -> list[Verdict]:
        stuck = self._cycle = self._stuck(self.waiting)
        if offers := {rank: request for rank, request in stuck.items() if request.optional}:
            return [self._close(Outcome.DROPPED, offers)]
        certain = self._stuck({rank: request for rank, request in stuck.items() if request.alone})
        keys = {request.key for request in certain.values()}
        # Wait for every member: a late one would match its call with the next of those that have raised.
        if keys and all(rank in stuck or rank in self.left for key in keys for rank in self.members(key)):
            return [self._close(Outcome.DEADLOCK, {r: each for r, each in stuck.items() if each.key in keys})]
        return []
