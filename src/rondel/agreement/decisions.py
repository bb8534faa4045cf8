"""What a verdict means for each rank, and the messages that carry it there."""

from collections.abc import Callable, Iterator
from typing import Any

from rondel.agreement import notes
from rondel.agreement.matcher import MISMATCH, ORPHANED, RUN, Matcher, Verdict

# A rank is told (verb, the serial number of its call or 0, detail). The verb is an outcome, with this detail:
#     RUN       the packed notes
#     MISMATCH  the key, each rank's spec, and each rank's encoded note
#     ORPHANED  the rank that has left, and why
#     DEADLOCK  the error's text
# or one of these:
STAND_IN = "stand in"  # take part in a call of the ranks that have not joined: its key, spec and packed notes
LEFT = "left"  # this rank's LEAVE has been seen by all that decide its calls
FIRST_LEFT = "first left"  # why rank 0 has left. The monitor of its host may end next.
CYCLE = "cycle"  # the text of a deadlock that another thread may yet end, or "" once it is gone
MISSING = "missing"  # the answer to ASK
HURRY = "hurry"  # an offer had to be dropped, which may happen each step: send WAIT sooner
PULSE = "pulse"  # other ranks of the job are finishing calls

Decision = tuple[str, int, Any]
Send = Callable[[int, Any], None]  # a rank or a host, and a message for it


def detail(verdict: Verdict, matcher: Matcher) -> Any:
    if verdict.outcome == RUN:
        return notes.merge(verdict)
    if verdict.outcome == MISMATCH:
        return verdict.key, specs(verdict), notes.by_rank(verdict)
    if verdict.outcome == ORPHANED:
        leaver = matcher.leaver(verdict.key)
        return leaver, matcher.left[leaver or 0]
    return None


def specs(verdict: Verdict) -> dict[int, Any]:
    table: dict[int, Any] = {}
    for party, request in verdict.requests.items():
        ranks = request.note if isinstance(request.note, dict) else verdict.parties[party]  # not the joined
        table |= request.spec if isinstance(request.spec, dict) else dict.fromkeys(ranks, request.spec)
    return table


def stand_ins(verdict: Verdict, packed: Any) -> Iterator[tuple[int, Decision]]:
    """The ranks that must take part in a call although they have joined, each with its message."""
    if verdict.outcome == RUN and len(verdict.requests) < len(verdict.parties):
        message = STAND_IN, 0, (verdict.key, next(iter(verdict.requests.values())).spec, packed)
        for party in verdict.parties.keys() - verdict.requests.keys():
            yield from ((rank, message) for rank in verdict.parties[party])
