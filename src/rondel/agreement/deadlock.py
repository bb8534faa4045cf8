"""Finds the ranks that wait for each other, and decides which of their calls to end. It is pure."""

import contextlib
import graphlib
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from rondel.agreement.events import ANY_SOURCE, OFFER, Key
from rondel.agreement.matcher import DEADLOCK, DROPPED, Matcher, Request


class Wait(NamedTuple):
    """The call in which a rank is blocked."""

    key: Key
    turn: int  # how many of the rank's open calls with this key come before it
    kind: str
    optional: bool
    alone: bool  # no other thread of the rank may make a call
    line: str

    @classmethod
    def of(cls, request: Request, turn: int, alone: bool, line: str) -> "Wait":
        return cls(request.key, turn, request.spec[0], request.kind == OFFER, alone, line)


Waits = dict[int, Wait]


class Finding(NamedTuple):
    stuck: Waits  # they wait for each other now, although another thread of theirs might yet end that
    outcome: str
    ended: Waits  # the calls that get the outcome


def search(waits: Waits, matcher: Matcher, posted: Callable[[Key], Counter[int]]) -> Finding:
    """`posted(key)` tells how many calls with that key each rank has open."""
    stuck = _stuck(waits, matcher, posted)
    if offers := {rank: wait for rank, wait in stuck.items() if wait.optional}:
        return Finding(stuck, DROPPED, offers)
    alone = {rank: wait for rank, wait in stuck.items() if wait.alone}
    keys = {wait.key for wait in _stuck(alone, matcher, posted).values()}
    # Wait for every member: a late one would match its call with the next of those that have raised.
    if not all(rank in stuck or rank in matcher.left for key in keys for rank in matcher.members(key)):
        keys.clear()
    return Finding(stuck, DEADLOCK, {rank: wait for rank, wait in stuck.items() if wait.key in keys})


def _stuck(waits: Waits, matcher: Matcher, posted: Callable[[Key], Counter[int]]) -> Waits:
    """The largest set of ranks in which each waits for another. The graph's nodes are calls, not ranks."""
    if len({wait.key for wait in waits.values()}) < 2:
        return {}
    numbers: dict[tuple[Key, int], int] = {}
    call_of = {
        rank: numbers.setdefault((wait.key, wait.turn), len(numbers))
        for rank, wait in waits.items()
        if not wait.key[1].endswith(ANY_SOURCE)  # it needs only one of its members
    }
    needs = {
        number: {call_of[rank] for rank in matcher.missing(key, turn, posted(key)) if rank in call_of}
        for (key, turn), number in numbers.items()
    }
    sorter = graphlib.TopologicalSorter(needs)
    with contextlib.suppress(graphlib.CycleError):  # it still yields the calls that no cycle holds up
        sorter.prepare()
    while free := sorter.get_ready():
        sorter.done(*free)
        for number in free:
            del needs[number]
    return {rank: waits[rank] for rank, number in call_of.items() if number in needs}
