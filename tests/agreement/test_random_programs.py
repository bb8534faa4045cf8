"""Seeded programs that mix all that a rank can do, while messages cross each other and hosts are lost."""

import graphlib
import itertools
from collections import Counter

from agreement.jobs import Monitors
from agreement.test_agreement import OUTCOMES, start, wait
from rondel.agreement import decisions, events, notes
from rondel.agreement.matcher import RUN


class Rank:
    def __init__(self, job, rank, groups, dice):
        self.job, self.rank, self.dice = job, rank, dice
        self.groups = [group for group in groups if not group or rank in group]
        self.made, self.todo = [], dice.randint(0, 15)
        self.blocked, self.said, self.left = 0, False, False

    def send(self, *entry, **note):
        self.job.send(self.rank, *entry, **note)

    def unfinished(self):
        done = {serial for verb, serial, _ in self.job.told[self.rank] if verb in OUTCOMES}
        return sorted({*range(1, len(self.made) + 1)} - done)

    def act(self):
        dice, unfinished = self.dice, self.unfinished()
        if self.blocked in unfinished:
            since, (kind, _) = len(self.made) - self.blocked, self.made[self.blocked - 1]
            if not self.said:
                wait(self.job, self.rank, calls_since=since)
                self.said = True
            elif dice.random() < 0.05:
                cancels = kind in (events.OFFER, events.RECV_ANY)
                self.send(events.CANCEL if cancels else events.ASK, note=[since])
            return
        self.blocked, self.said = 0, False
        if unfinished and dice.random() < 0.35:
            self.blocked = dice.choice(unfinished)
        elif self.todo:
            self.call()
        else:
            self.left = True
            self.send(events.LEAVE, note="has left.")

    def call(self):
        dice, rank, size = self.dice, self.rank, self.job.size
        group, peer = dice.choice(self.groups), (rank + dice.randrange(1, size)) % size
        pair = None if size == 2 else tuple(sorted([rank, peer]))
        kind, key, name = dice.choice(
            [
                *[(events.POST, (group, "calls", dice.choice("aaab")), "allreduce")] * 3,
                (events.OFFER, (group, "offers", None), "backward"),
                (events.POST, (pair, f"to {dice.choice([rank, peer, peer])}", None), events.P2P),
                (events.RECV_ANY, (None, f"to {rank}{events.ANY_SOURCE}", None), events.P2P),
                (events.POST, events.JOIN, "join"),
            ]
        )
        self.made.append((kind, key))
        self.todo -= 1
        self.blocked = len(self.made) if key == events.JOIN or dice.random() < 0.4 else 0
        self.send(kind, key, (name, {}, (name != "join" and dice.random() < 0.05,)), note=(rank, self.todo))

    def ran(self):
        """The calls in which it has taken part, in order, each with the number of its members."""
        for verb, serial, detail in self.job.told[self.rank]:
            if verb in (RUN, decisions.STAND_IN):
                key, packed = (self.made[serial - 1][1], detail) if serial else detail[::2]
                members = key[0] or range(self.job.size)
                if key != events.JOIN:
                    call = frozenset(notes.unpack(packed, members).values())
                    yield call, 2 if key[1].startswith("to ") else len(members)


def test_each_call_gets_one_outcome_and_nothing_stays_behind():
    seen = Counter()
    for seed in range(200):
        job, dice = start(Monitors, size := 2 + seed % 5, seed)
        groups = [None, *(tuple(sorted(dice.sample(range(size), dice.randrange(1, size)))) for _ in "ab")]
        ranks, lost = [Rank(job, rank, groups, dice) for rank in range(size)], []
        for _ in range(20_000):
            if not (live := [rank for rank in ranks if not rank.left and rank.rank not in lost]):
                break
            for _ in range(dice.randrange(3)):
                job.step()
            dice.choice(live).act()
            if seed % 3 == 0 and not lost and len(job.relays) > 1 and dice.random() < 0.02:
                lost = job.lose(dice.choice([*job.relays][1:]))
        assert not live, seed
        job.settle()
        order, ran = graphlib.TopologicalSorter(), Counter()
        for rank in [rank for rank in ranks if rank.rank not in lost]:
            told = job.told[rank.rank]
            seen.update(verb for verb, _, _ in told)
            assert not rank.unfinished() and sum(verb in OUTCOMES for verb, _, _ in told) == len(rank.made)
            assert (decisions.LEFT, 0, None) in told
            ran.update(calls := [*rank.ran()])
            for earlier, later in itertools.pairwise(calls):
                order.add(later, earlier)
        order.prepare()
        assert lost or all(count == members for (_, members), count in ran.items()), seed
        for relay in job.relays.values():
            assert not (relay._records or relay._record_of or relay._cancelled or relay._matcher.open), seed
        assert not job.sequencer._matcher.open, seed
    assert min(seen[verb] for verb in (*OUTCOMES, decisions.STAND_IN)) > 10
