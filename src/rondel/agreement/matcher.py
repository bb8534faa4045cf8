"""Matches the calls of parties, which are ranks or whole hosts. It is pure: no clock, and no I/O."""

import itertools
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rondel.agreement import events
from rondel.agreement.events import ANY_SOURCE, JOIN, Key

Parties = Mapping[int, Sequence[int]]  # those that must make a call, each with the members that it speaks for

# Outcomes.
RUN = "run"  # all members made the call, or stand in for it since they have joined
MISMATCH = "mismatch"  # they made it with different arguments
DROPPED = "dropped"  # it was cancelled, or was an offer that cannot be met
DEADLOCK = "deadlock"  # it is one of the calls in which ranks wait for each other
ORPHANED = "orphaned"  # a member has left


@dataclass(slots=True, eq=False)
class Request:
    party: int
    kind: int
    key: Key
    spec: Any  # a Spec; or one for each rank, from a host whose ranks disagree
    note: Any
    serial: int  # its number among the requests of whoever sent it
    token: Any = None  # for the caller's use
    arrival: int = 0


class Verdict(NamedTuple):
    outcome: str
    key: Key
    parties: Parties
    requests: dict[int, Request]  # by party, in the order of arrival


class Matcher:
    def __init__(self, size: int) -> None:
        self.open: dict[Key, dict[int, deque[Request]]] = {}
        self.left: dict[int, str] = {}
        self.joined: set[int] = set()
        self._everyone = range(size)
        self._parties: dict[Key, Parties] = {}  # of each open key
        self._arrivals = itertools.count()
        self._any_source: dict[Key, str] = {}  # open RECV_ANY keys, each with the name space of its sends

    def members(self, key: Key) -> Sequence[int]:
        return key[0] or self._everyone

    def leaver(self, key: Key) -> int | None:
        """The first member to have left."""
        gone = self.left.keys() & key[0] if key[0] and self.left else self.left
        return next(rank for rank in self.left if rank in gone) if gone else None

    def turn(self, request: Request) -> int:
        """How many open requests of its party come before this one."""
        return self.open[request.key][request.party].index(request)

    def posted(self, key: Key) -> Counter[int]:
        """How many calls each rank has open."""
        queues = self.open.get(key, {}).items()
        return Counter({rank: len(queue) for party, queue in queues for rank in self._parties[key][party]})

    def missing(self, key: Key, turn: int, posted: Counter[int]) -> list[int]:
        """The ranks that a call still needs."""
        joined = () if key == JOIN else self.joined
        return [rank for rank in self.members(key) if posted[rank] <= turn and rank not in joined]

    def post(self, request: Request, parties: Parties) -> list[Verdict]:
        key, request.arrival = request.key, next(self._arrivals)
        if (queues := self.open.get(key)) is None:
            queues, self._parties[key] = self.open.setdefault(key, {}), parties
            if request.kind == events.RECV_ANY:
                self._any_source[key] = events.space(key)
        queues.setdefault(request.party, deque()).append(request)
        if key == JOIN:
            return self.join(request.party)
        if self._any_source and isinstance(request.spec, tuple) and request.spec[0] == events.P2P:
            return self._settle([key]) + self._assign_sender(events.space(key))
        if len(queues) + len(self.joined) < len(parties) and not self.left:
            return []
        return self._settle([key])

    def join(self, rank: int) -> list[Verdict]:
        """From now on `rank` stands in for the calls that it does not make."""
        self.joined.add(rank)
        return self._settle(list(self.open))

    def leave(self, rank: int, why: str) -> list[Verdict]:
        self.left.setdefault(rank, why)
        return self._settle(list(self.open))

    def close(self, outcome: str, requests: Sequence[Request]) -> Verdict:
        """Take open requests of one key out."""
        key = requests[0].key
        queues, parties = self.open[key], self._parties[key]
        for request in requests:
            (queue := queues[request.party]).remove(request)
            if not queue:
                del queues[request.party]
        if key == JOIN:
            self.joined = set(queues)
        if not queues:
            del self.open[key], self._parties[key]
            self._any_source.pop(key, None)
        return Verdict(outcome, key, parties, {request.party: request for request in requests})

    def _settle(self, keys: list[Key]) -> list[Verdict]:
        verdicts = []
        for key in sorted(keys, key=JOIN.__eq__):  # the last rank to join stands in before the join ends
            orphaned = bool(self.left) and self._orphaned(key)
            while (queues := self.open.get(key)) and (orphaned or self._complete(key)):
                first, *_ = requests = [queue[0] for queue in queues.values()]
                if not orphaned and [request.spec for request in requests].count(first.spec) == len(requests):
                    outcome = RUN if isinstance(first.spec, tuple) else MISMATCH
                else:
                    outcome = ORPHANED if orphaned else MISMATCH
                dropped = outcome != RUN and first.kind == events.OFFER
                verdicts.append(self.close(DROPPED if dropped else outcome, requests))
        return verdicts

    def _orphaned(self, key: Key) -> bool:
        if not key[1].endswith(ANY_SOURCE):
            return self.leaver(key) is not None
        present = set(self.members(key)) - self.left.keys()
        return len(present) < 2 or present.isdisjoint(self.open[key])

    def _complete(self, key: Key) -> bool:
        queues, parties = self.open[key], self._parties[key]
        if len(queues) == len(parties):
            return True
        if not self.joined or key == JOIN or key[1].endswith(ANY_SOURCE):
            return False
        return all(party in queues or self.joined.issuperset(ranks) for party, ranks in parties.items())

    def _assign_sender(self, space: str) -> list[Verdict]:
        """Make the oldest RECV_ANY in a name space a recv from the rank that has waited longest to send."""
        for wildcard in [key for key, own in self._any_source.items() if own == space]:
            ((receiver, recvs),) = self.open[wildcard].items()
            pairs = [
                queues
                for key, queues in self.open.items()  # groups with no member in common may share a name
                if key[1] == space and receiver in self.members(key) and receiver not in queues
            ]
            if sends := [queue[0] for queues in pairs for queue in queues.values()]:
                send, recv = min(sends, key=lambda request: request.arrival), recvs[0]
                self.close(DROPPED, [recv])
                recv.key, self.open[send.key][receiver] = send.key, deque([recv])
                return self._settle([send.key])
        return []
