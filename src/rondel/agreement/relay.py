"""The part of agreement that runs in each host's monitor. It is pure: server.py does its I/O and keeps time.

It matches the calls of the host's ranks. A call whose members are all here goes no further. For any other,
one record goes to the sequencer once the members that are here have made it. A join, and a send or recv that
the sequencer must match, make a record each.

Ranks run calls in the order in which they are told to. All hosts get the sequencer's verdicts in one order,
and each fits its own in between, so no two ranks wait for each other in different transfers.
"""

import itertools
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from rondel.agreement import decisions, events, notes
from rondel.agreement.deadlock import Wait
from rondel.agreement.decisions import Send
from rondel.agreement.matcher import DROPPED, ORPHANED, RUN, Matcher, Parties, Request, Verdict

_MOST_HEADS = 1024  # that the sequencer keeps for each host
_MOST_SHARING = 8
_MOST_SPACES = 1024


def assign(hosts: list[list[int]]) -> list[list[int]]:
    """The ranks of each relay. A few hosts of one rank each all use the first host's, to save two hops."""
    share = len(hosts) <= _MOST_SHARING and all(len(ranks) == 1 for ranks in hosts)
    return [[*range(len(hosts))]] if share else hosts


class Relay:
    def __init__(self, size: int, ranks: list[int], up: Callable[[Any], None], down: Send) -> None:
        """`up` sends to the sequencer: the name of one of its handlers, then the arguments."""
        self._size, self._ranks, self._up, self._down = size, ranks, up, down
        self._matcher = Matcher(size)
        self._local = lru_cache(maxsize=4096)(self._find_local)
        self._posts = dict.fromkeys(ranks, 0)
        self._calls: dict[int, dict[int, Request]] = {rank: {} for rank in ranks}  # undecided, by serial
        self._records: dict[int, Verdict] = {}  # those that are with the sequencer, by number
        self._record_of: dict[Request, int] = {}
        self._numbers = itertools.count(1)
        self._heads: dict[bytes, int] = {}  # a head travels once, and then as its number
        self._cancelled: set[Request] = set()  # of those in records
        self._wildcard_spaces: set[str] = set()
        self.leaving: set[int] = set()
        self._cut_off = False
        # For the sequencer's deadlock search.
        self._waiting: dict[int, tuple[Request, bool, str]] = {}
        self._snapshot: tuple[dict[int, Any], dict[Any, Any]] = {}, {}
        self._seen_before: set[Request] = set()
        self._breaks, self._new_wait = 0, False
        self._ran, self._pulse = False, 0
        self.handlers: dict[str, Callable[..., None]] = {
            "verdict": self._on_verdict,
            "withdrawn": self._on_withdrawn,
            "break": self._on_break,
            "left": self._on_left,
            "pulse": self._on_pulse,
            "tell": down,
        }

    def on_entry(self, rank: int, entry: bytes) -> None:
        head, note = events.split(entry)
        kind, key, spec = events.decode_head(head)
        if rank in self.leaving:
            return
        if kind != events.ASK and rank in self._waiting:
            del self._waiting[rank]
            self._retract()
        if kind in events.CALLS:
            serial = self._posts[rank] = self._posts[rank] + 1
            packed = events.decode_note(note) if kind == events.FOLD else note
            self._calls[rank][serial] = request = Request(rank, kind, key, spec, packed, serial, head)
            self._post(request)
        elif kind == events.LEAVE:
            self.on_leave(rank, events.decode_note(note))
        elif kind != events.RESUME:
            since, *rest = events.decode_note(note)
            if found := self._calls[rank].get(self._posts[rank] - since):
                self._about(kind, found, *rest)

    def on_leave(self, rank: int, why: str) -> None:
        if rank not in self.leaving:
            self.leaving.add(rank)
            self._waiting.pop(rank, None)
            self._retract()
            self._on_left(rank, why)
            for other in self._posts.keys() - self.leaving if rank == 0 else ():
                self._down(other, (decisions.FIRST_LEFT, 0, why))
            self._down(rank, (decisions.LEFT, 0, None)) if self._cut_off else self._up(("leave", rank, why))

    def on_sequencer_lost(self) -> None:
        """Groups within this host go on."""
        self._cut_off = True
        for rank in range(self._size):
            if rank not in self._posts:
                self._on_left(rank, "was cut off when the host of rank 0 ended." if rank else "has died.")
        for number in list(self._records):
            self._orphan(number)
        for rank in self.leaving:
            self._down(rank, (decisions.LEFT, 0, None))

    def end_batch(self) -> None:
        """Call when no more input is at hand."""
        if self._new_wait:
            self._send_snapshot()

    def tick(self) -> None:
        """Call a few times a second."""
        self._send_snapshot()
        self._seen_before = {queue[0] for queues in self._matcher.open.values() for queue in queues.values()}
        if self._ran or self._open_ended():
            self._up(("pulse", self._ran))
        self._ran = False

    def _find_local(self, members: tuple[int, ...] | None) -> tuple[Parties, bool]:
        """The members on this host, and whether they are all."""
        parties = {rank: (rank,) for rank in self._ranks if not members or rank in members}
        return parties, len(parties) == (len(members) if members else self._size)

    def _post(self, request: Request) -> None:
        key, rank = request.key, request.party
        parties, whole = self._local(key[0])
        if key == events.JOIN:
            self._settle(self._matcher.join(rank))
        elif request.kind == events.RECV_ANY and not whole:
            self._share_space(events.space(key))
        elif request.spec[0] != events.P2P or (whole and events.space(key) not in self._wildcard_spaces):
            return self._settle(self._matcher.post(request, parties))
        self._forward_alone(request)

    def _share_space(self, space: str) -> None:
        """A sender on any host may meet a RECV_ANY, so the sequencer must now match the local ones too."""
        if space not in self._wildcard_spaces:
            if len(self._wildcard_spaces) >= _MOST_SPACES:  # as when each step has a tag of its own
                self._wildcard_spaces &= {events.space(record.key) for record in self._records.values()}
            self._wildcard_spaces.add(space)
            local = [queues for key, queues in self._matcher.open.items() if events.space(key) == space]
            waiting = [request for queues in local for queue in queues.values() for request in queue]
            self._retract()
            for request in sorted(waiting, key=lambda request: request.arrival):
                self._matcher.close(DROPPED, [request])
                self._forward_alone(request)

    def _about(self, kind: int, request: Request, alone: bool = False, line: str = "") -> None:
        if kind == events.WAIT:
            self._waiting[request.party], self._new_wait = (request, alone, line), True
        elif kind == events.ASK:
            self._send_snapshot()
            self._up(("ask", request.party, *self._describe(request, False, "")))
        elif request in self._record_of:
            self._cancelled.add(request)
            self._up(("cancel", self._record_of[request]))
        else:
            self._retract()
            self._deliver(self._matcher.close(DROPPED, [request]), DROPPED, None)

    def _settle(self, verdicts: list[Verdict]) -> None:
        for verdict in verdicts:
            if not self._snapshot[0].keys().isdisjoint(verdict.requests):
                self._retract()
            if self._local(verdict.key[0])[1] or self._matcher.leaver(verdict.key) is not None:
                self._deliver(verdict, verdict.outcome, decisions.detail(verdict, self._matcher))
                self._ran = True
            elif verdict.outcome == RUN:
                self._forward(verdict, self._ranks[0], notes.merge(verdict))
            else:
                self._forward(verdict, self._ranks[0], notes.by_rank(verdict), decisions.specs(verdict))

    def _forward_alone(self, request: Request) -> None:
        rank = request.party
        self._forward(Verdict(RUN, request.key, {rank: (rank,)}, {rank: request}), rank, request.note)

    def _forward(self, verdict: Verdict, party: int, note: notes.Packed, specs: Any = None) -> None:
        self._records[number := next(self._numbers)] = verdict
        for request in verdict.requests.values():
            self._record_of[request], head = number, request.token
        if self._cut_off:
            return self._orphan(number)
        if head not in self._heads:
            if len(self._heads) == _MOST_HEADS:
                self._heads.clear()
            self._up(("head", self._heads.setdefault(head, len(self._heads)), head))
        self._up(("record", number, party, self._heads[head], note, specs))

    def _orphan(self, number: int) -> None:
        """End a record for lack of a sequencer."""
        needs_rank_0 = 0 in self._matcher.members(self._records[number].key)
        why = self._matcher.left[0] if needs_rank_0 else "has ended, and so has its host's sequencer."
        self._on_verdict([number], ORPHANED, (0, why))

    def _deliver(self, verdict: Verdict, outcome: str, detail: Any) -> None:
        for rank, request in verdict.requests.items():
            del self._calls[rank][request.serial]
            self._record_of.pop(request, None)
            self._cancelled.discard(request)
            if self._waiting and self._waiting.get(rank, [None])[0] is request:
                del self._waiting[rank]
            dropped = outcome == ORPHANED and request.kind == events.OFFER
            self._down(rank, (DROPPED if dropped else outcome, request.serial, detail))
        if verdict.key == events.JOIN:
            self._matcher.joined -= verdict.requests.keys()
        if outcome == RUN:
            for rank, message in decisions.stand_ins(verdict, detail):
                self._down(rank, message)

    def _on_verdict(self, numbers: list[int], outcome: str, detail: Any) -> None:
        for number in numbers:
            self._deliver(self._records.pop(number), outcome, detail)
        if outcome == ORPHANED and detail[0] not in self._matcher.left:
            self._on_left(*detail)  # or a rank here that leaves over it would be taken for the first

    def _on_withdrawn(self, number: int) -> None:
        """The sequencer has given a record back. The calls in it that were not cancelled stay open."""
        verdict = self._records.pop(number)
        self._retract()
        for rank, request in verdict.requests.items():
            if request in self._cancelled:
                self._deliver(verdict._replace(requests={rank: request}), DROPPED, None)
            else:
                del self._record_of[request]
                self._post(request)

    def _on_break(self, numbers: list[int], serials: dict[int, int], outcome: str, text: str) -> None:
        """End the records, and the calls by rank and serial, in which ranks wait for each other."""
        self._breaks, self._snapshot = self._breaks + 1, ({}, {})
        for rank in self._waiting if outcome == DROPPED else ():
            self._down(rank, (decisions.HURRY, 0, None))
        self._on_verdict(numbers, outcome, text)
        for rank, serial in serials.items():
            if (request := self._calls[rank].get(serial)) and request not in self._record_of:
                self._deliver(self._matcher.close(outcome, [request]), outcome, text)
        self._new_wait = bool(self._waiting)

    def _on_left(self, rank: int, why: str) -> None:
        self._settle(self._matcher.leave(rank, why))

    def _open_ended(self) -> list[int]:
        calls = [request for own in self._calls.values() for request in own.values()]
        return [*{request.party for request in calls if request.spec[0] in events.OPEN_ENDED}]

    def _on_pulse(self, pulse: int) -> None:
        for rank in self._open_ended() if pulse != self._pulse else ():
            self._down(rank, (decisions.PULSE, 0, None))
        self._pulse = pulse

    def _describe(self, request: Request, alone: bool, line: str) -> tuple[int, int, tuple[Any, ...]]:
        """The number of its record, or else 0; its serial; and a Wait whose turn counts on this host."""
        number = self._record_of.get(request, 0)
        turn = 0 if number else self._matcher.turn(request)
        return number, request.serial, tuple(Wait.of(request, turn, alone, line))

    def _send_snapshot(self) -> None:
        """Tell the sequencer of long waits, and of old calls that lack a member on this host."""
        waits = {rank: self._describe(*waiting) for rank, waiting in self._waiting.items()}
        posted: dict[Any, dict[int, int]] = {}
        for key, queues in self._matcher.open.items():
            for rank, queue in queues.items():
                if rank in waits or queue[0] in self._seen_before:
                    posted.setdefault(key, {})[rank] = len(queue)
        self._new_wait = False
        if (waits, posted) != self._snapshot:
            self._snapshot = waits, posted
            self._up(("snapshot", self._breaks, waits, posted))

    def _retract(self) -> None:
        """A waiting rank's calls are about to change. This goes up first, so the search never sees a mix."""
        if self._snapshot[0]:
            self._snapshot = {}, {}
            self._up(("snapshot", self._breaks, {}, {}))
