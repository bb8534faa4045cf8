"""The part of agreement that runs once, in the monitor of rank 0's host. It is pure, as the relays are.

It matches the hosts' records, and sends each verdict to the hosts that have a member. From their snapshots of
long waits it finds deadlocks, and calls that wait for a rank that has left. Hosts go by their first ranks.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

from rondel.agreement import deadlock, decisions, events, reports
from rondel.agreement.deadlock import Wait
from rondel.agreement.decisions import Send
from rondel.agreement.events import Key, Spec
from rondel.agreement.matcher import DEADLOCK, DROPPED, Matcher, Parties, Request, Verdict


class Sequencer:
    def __init__(self, hosts: list[list[int]], names: Sequence[str], send: Send) -> None:
        """`send` takes a host, and the name of one of its relay's handlers with the arguments."""
        self._names, self._send = names, send
        self._host_of = {rank: ranks[0] for ranks in hosts for rank in ranks}
        self._matcher = Matcher(len(names))
        self._parties = lru_cache(maxsize=65536)(self._find_parties)
        self._heads: dict[int, dict[int, tuple[int, Key, Spec, Parties]]] = {ranks[0]: {} for ranks in hosts}
        self._records: dict[int, dict[int, Request]] = {ranks[0]: {} for ranks in hosts}
        self._snapshots: dict[int, tuple[dict[int, Any], dict[Key, dict[int, int]]]] = {}
        self._breaks: Counter[int] = Counter()
        self._cycle = 0, ""  # the rank that warns of it, and its text
        self._pulse = 0
        self.search_due = False
        self.handlers: dict[str, Callable[..., None]] = {  # each takes the host, then the arguments
            "head": self._on_head,
            "record": self._on_record,
            "cancel": self._on_cancel,
            "leave": self._on_leave,
            "snapshot": self._on_snapshot,
            "ask": self._on_ask,
            "pulse": self._on_pulse,
        }

    def on_host_lost(self, host: int) -> None:
        self._snapshots.pop(host, None)
        for rank in [rank for rank, first in self._host_of.items() if first == host]:
            self._on_leave(host, rank, "has died.")

    def _find_parties(self, members: tuple[int, ...] | None, by_rank: bool) -> Parties:
        parties: dict[int, list[int]] = {}
        for rank in sorted(members or self._host_of):
            parties.setdefault(rank if by_rank else self._host_of[rank], []).append(rank)
        return dict(sorted(parties.items()))

    def _on_head(self, host: int, number: int, head: bytes) -> None:
        kind, key, spec = events.decode_head(head)
        self._heads[host][number] = kind, key, spec, self._parties(key[0], spec[0] in events.OPEN_ENDED)

    def _on_record(self, host: int, number: int, party: int, head: int, note: Any, specs: Any) -> None:
        kind, key, spec, parties = self._heads[host][head]
        self._records[host][number] = request = Request(party, kind, key, specs or spec, note, number, host)
        for verdict in self._matcher.post(request, parties):
            self._announce(verdict)

    def _on_cancel(self, host: int, number: int) -> None:
        if request := self._records[host].pop(number, None):
            self._matcher.close(DROPPED, [request])
            self._send(host, ("withdrawn", number))

    def _on_leave(self, host: int, rank: int, why: str) -> None:
        for verdict in self._matcher.leave(rank, why):
            self._announce(verdict)
        for other in self._records if rank == 0 else ():  # they could not ask once this host has gone
            self._send(other, ("left", rank, why))
        self._tell(rank, (decisions.LEFT, 0, None))
        self.search_due |= bool(self._snapshots)

    def _on_pulse(self, host: int, ran: bool) -> None:
        self._pulse += ran
        self._send(host, ("pulse", self._pulse))

    def _announce(self, verdict: Verdict) -> None:
        detail, numbers = decisions.detail(verdict, self._matcher), dict[int, list[int]]()
        for request in verdict.requests.values():
            del self._records[request.token][request.serial]
            numbers.setdefault(request.token, []).append(request.serial)
        for host, own in numbers.items():
            self._send(host, ("verdict", own, verdict.outcome, detail))
        for rank, message in decisions.stand_ins(verdict, detail):
            self._tell(rank, message)
        self._pulse += 1
        self.search_due |= bool(self._cycle[1])

    def _tell(self, rank: int, message: decisions.Decision) -> None:
        self._send(self._host_of[rank], ("tell", rank, message))

    def _on_snapshot(self, host: int, breaks: int, waits: Any, posted: Any) -> None:
        self._snapshots.pop(host, None)
        if breaks == self._breaks[host] and (waits or posted):  # else it has calls that are being ended
            self._snapshots[host] = waits, posted
        self.search_due = True

    def _counter(self) -> Callable[[Key], Counter[int]]:
        """A function that tells how many calls with a key each rank has open, here and on its host."""
        held: dict[Key, Counter[int]] = {}
        for _, posted in self._snapshots.values():
            for key, counts in posted.items():
                held.setdefault(key, Counter()).update(counts)
        return cache(lambda key: self._matcher.posted(key) + held.get(key, Counter()))

    def _place(self, host: int, number: int, wait: Wait) -> Wait | None:
        """`wait` with its turn in the whole job. None if its verdict is on the way."""
        if not number:
            ahead = self._matcher.open.get(wait.key, {}).get(host, ())
            return wait._replace(turn=wait.turn + len(ahead))
        request = self._records[host].get(number)
        return wait._replace(turn=self._matcher.turn(request)) if request else None

    def _on_ask(self, host: int, rank: int, number: int, serial: int, described: Any) -> None:
        wait = self._place(host, number, Wait(*described))
        missing = self._matcher.missing(wait.key, wait.turn, self._counter()(wait.key)) if wait else []
        self._tell(rank, (decisions.MISSING, serial, missing))

    def search(self) -> None:
        """Call when `search_due`. It takes time in proportion to the ranks that have waited long."""
        matcher, waits, self.search_due = self._matcher, deadlock.Waits(), False
        leaver = cache(matcher.leaver)
        for host, (described, posted) in self._snapshots.items():
            for rank in {leaver(key) for key in posted} - {None}:
                self._send(host, ("left", rank, matcher.left[rank or 0]))
            for rank, (number, _, fields) in described.items():
                if (wait := self._place(host, number, Wait(*fields))) and leaver(wait.key) is None:
                    waits[rank] = wait
        stuck, outcome, ended = deadlock.search(waits, matcher, self._counter())
        if ended:
            self._break(stuck, outcome, ended)  # their hosts send new snapshots, which start a new search
        cycle = (min(stuck), reports.deadlock(stuck, self._names)) if stuck and not ended else (0, "")
        if cycle != self._cycle:
            for rank, text in [(self._cycle[0], ""), cycle]:
                self._tell(rank, (decisions.CYCLE, 0, text))
            self._cycle = cycle

    def _break(self, stuck: deadlock.Waits, outcome: str, ended: deadlock.Waits) -> None:
        text = reports.deadlock(ended, self._names) if outcome == DEADLOCK else ""
        for host in {self._host_of[rank] for rank in stuck}:
            own = {rank: each for rank, each in self._snapshots.pop(host)[0].items() if rank in ended}
            numbers = sorted({number for number, _, _ in own.values() if number})
            for number in numbers:
                self._matcher.close(outcome, [self._records[host].pop(number)])
            serials = {rank: serial for rank, (number, serial, _) in own.items() if not number}
            self._breaks[host] += 1
            self._send(host, ("break", numbers, serials, outcome, text))
