"""Agreement in a job whose ranks all share memory. No process decides for the others: each rank feeds the
same log to a matcher of its own, and so all reach the same verdicts in the same order.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

from rondel.agreement import client, deadlock, decisions, events, reports
from rondel.agreement.deadlock import Wait
from rondel.agreement.decisions import Decision
from rondel.agreement.matcher import DEADLOCK, DROPPED, Matcher, Parties, Request, Verdict
from rondel.agreement.notes import Notes


class SharedLog(client.Log, Protocol):
    def read(self) -> tuple[int, bytes] | None: ...
    def agree(self, entry: bytes, head: int, members: int, patience: float, /) -> dict[int, bytes] | int: ...


@lru_cache(maxsize=4096)
def _parties(members: Sequence[int]) -> Parties:
    return {rank: (rank,) for rank in members}


class Replay:
    """An Agreement. Calls that take the fast path are never fed to it, and get no number."""

    def __init__(self, rank: int, names: Sequence[str], log: SharedLog) -> None:
        self._rank, self._names, self.log = rank, names, log
        self._matcher = Matcher(len(names))
        self._calls, self._posts = 0, Counter[int]()
        self._open: dict[tuple[int, int], Request] = {}  # by rank and serial
        self._waiting: dict[int, tuple[Request, bool, str]] = {}
        self._stuck: deadlock.Waits = {}

    def count(self) -> int:
        self._calls += 1
        return self._calls

    def attempt(self, entry: bytes, head: int, members: Sequence[int], patience: float) -> Notes | int:
        found = self.log.agree(entry, head, len(members), client.scaled(patience, len(members)))
        if isinstance(found, int):
            return found
        return {rank: events.decode_note(note) for rank, note in found.items()}

    def read(self, until: int = 0) -> list[Decision]:
        # Stopping at the caller's own verdict leaves the others' next calls unread, and so the engine idle.
        found: list[Decision] = []
        while item := self.log.read():
            if new := self.feed(*item):
                found += new
                if until and until in [serial for _, serial, _ in new]:
                    break
        return found

    def busy(self, members: Sequence[int]) -> bool:
        return bool(self._open) and any(rank in members for rank, _ in self._open)

    def patience(self) -> float:
        """Every rank must replay a WAIT, and it can only show a deadlock among two open calls or more."""
        return client.PATIENCE if len(self._matcher.open) > 1 else client.LONG_PATIENCE

    def cycle(self) -> str:
        warns = self._stuck and min(self._stuck) == self._rank
        return reports.deadlock(self._stuck, self._names) if warns else ""

    def feed(self, rank: int, entry: bytes) -> list[Decision]:
        matcher, (head, note) = self._matcher, events.split(entry)
        kind, key, spec = events.decode_head(head)
        if rank in matcher.left:
            return []
        if self._waiting and kind != events.ASK:
            self._resume(rank)
        if kind in events.CALLS:
            serial = self._posts[rank] = self._posts[rank] + 1
            self._open[rank, serial] = request = Request(rank, kind, key, spec, note, serial)
            verdicts = matcher.post(request, _parties(matcher.members(key)))
            return self._decide(verdicts) if verdicts else []
        if kind == events.LEAVE:
            found = self._decide(matcher.leave(rank, events.decode_note(note))) + self._break_deadlock()
            return found + [(decisions.LEFT, 0, None)] * (rank == self._rank)
        since, *rest = events.decode_note(note) or [-1]
        if not (meant := self._open.get((rank, self._posts[rank] - since))):
            return []
        if kind == events.CANCEL:
            return self._decide([matcher.close(DROPPED, [meant])])
        if kind == events.ASK:
            missing = matcher.missing(meant.key, matcher.turn(meant), matcher.posted(meant.key))
            return [(decisions.MISSING, meant.serial, missing)] * (rank == self._rank)
        self._waiting[rank] = meant, rest[0], rest[1]
        return self._break_deadlock()

    def _resume(self, rank: int) -> None:
        if self._waiting.pop(rank, None) and rank in self._stuck:
            self._stuck = {}

    def _decide(self, verdicts: list[Verdict], text: str = "") -> list[Decision]:
        found = []
        for verdict in verdicts:
            for rank, request in verdict.requests.items():
                del self._open[rank, request.serial]
                if self._waiting and self._waiting.get(rank, [None])[0] is request:
                    self._resume(rank)
            if self._rank in verdict.parties:
                detail = text or decisions.detail(verdict, self._matcher)
                if own := verdict.requests.get(self._rank):
                    found.append((verdict.outcome, own.serial, detail))
                else:
                    found += [
                        each for rank, each in decisions.stand_ins(verdict, detail) if rank == self._rank
                    ]
        return found

    def _break_deadlock(self) -> list[Decision]:
        matcher = self._matcher
        if len(matcher.open) < 2:
            return []
        waits = {
            rank: Wait.of(each, matcher.turn(each), alone, line)
            for rank, (each, alone, line) in self._waiting.items()
        }
        self._stuck, outcome, ended = deadlock.search(waits, matcher, matcher.posted)
        text = reports.deadlock(ended, self._names) if ended and outcome == DEADLOCK else ""
        found = self._decide([matcher.close(outcome, [self._waiting[rank][0]]) for rank in ended], text)
        return found + self._break_deadlock() if ended else found  # an offer may have hidden another cycle
