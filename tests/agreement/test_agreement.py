"""Seeded programs, on one host and through the monitors."""

import graphlib
import itertools
import math
import random
from collections import Counter

import pytest

from agreement.jobs import Monitors, OneHost
from rondel.agreement import decisions, events, notes, reports
from rondel.agreement.matcher import DEADLOCK, DROPPED, MISMATCH, ORPHANED, RUN

OUTCOMES = (RUN, MISMATCH, DROPPED, DEADLOCK, ORPHANED)
both_ways = pytest.mark.parametrize("way", [OneHost, Monitors])


def start(way, size, seed):
    """A job whose ranks are spread over hosts at random."""
    dice, hosts = random.Random(seed), {}
    count = dice.randint(1, size)
    for rank in range(size):
        hosts.setdefault(dice.randrange(count), []).append(rank)
    return way([*hosts.values()], dice), dice


def post(job, rank, name, members=None, shape=(1,), kind=events.POST, note=None):
    job.send(
        rank, kind, (members, "allreduce", name), ("allreduce", {}, (("float32", "cpu", shape),)), note=note
    )


def wait(job, rank, alone=True, calls_since=0):
    job.send(rank, events.WAIT, note=(calls_since, alone, f"train.py:{rank}"))


def outcomes(told):
    return [[verb for verb, _, _ in each if verb in OUTCOMES] for each in told]


@both_ways
def test_a_right_program_runs_each_call_once_and_in_one_order_under_any_schedule(way):
    for seed in range(300):
        job, dice = start(way, size := 1 + seed % 7, seed)
        calls = [
            (dice.choice("ab"), tuple(sorted(dice.sample(range(size), dice.randint(1, size)))))
            for _ in range(12)
        ]
        own = [[n for n, (_, members) in enumerate(calls) if rank in members] for rank in range(size)]
        made, blocked = [0] * size, set()
        for _ in range(100_000):
            if [*map(len, outcomes(job.told))] == [*map(len, own)]:
                break
            job.step()
            rank = dice.randrange(size)
            if rank in blocked and (RUN, made[rank]) not in [each[:2] for each in job.told[rank]]:
                if dice.random() < 0.2:
                    wait(job, rank)
            elif made[rank] < len(own[rank]):
                number, made[rank] = own[rank][made[rank]], made[rank] + 1
                (blocked.add if dice.random() < 0.6 else blocked.discard)(rank)
                post(job, rank, *calls[number], shape=(number,), note=(number, rank * (number % 2)))
        order = graphlib.TopologicalSorter()
        for rank, told in enumerate(job.settle()):
            assert outcomes([told]) == [[RUN] * len(own[rank])], seed
            ran = [(own[rank][serial - 1], packed) for verb, serial, packed in told if verb == RUN]
            assert sorted(number for number, _ in ran) == own[rank]
            for number, packed in ran:
                members = calls[number][1]
                assert dict(notes.unpack(packed, members)) == {r: (number, r * (number % 2)) for r in members}
            for (earlier, _), (later, _) in itertools.pairwise(ran):
                order.add(later, earlier)
        order.prepare()  # raises if ranks would wait for each other in different transfers


@both_ways
def test_any_blocking_program_ends_and_a_call_runs_on_all_its_members_or_on_none(way):
    seen = Counter()
    for seed in range(300):
        job, dice = start(way, size := 2 + seed % 5, seed)
        groups = [None, None, *(tuple(sorted(dice.sample(range(size), 2))) for _ in range(2))]
        made, joins = [[] for _ in range(size)], [dice.random() < 0.3 for _ in range(size)]
        todo, waited, left = [dice.randint(0, 6) for _ in range(size)], set(), set()
        for _ in range(50_000):
            job.step()
            rank = dice.randrange(size)
            if len(outcomes([job.told[rank]])[0]) < len(made[rank]):
                if rank not in waited:
                    waited.add(rank)
                    wait(job, rank)
                continue
            waited.discard(rank)
            if todo[rank]:
                todo[rank] -= 1
                members = dice.choice([group for group in groups if not group or rank in group])
                made[rank].append(members)
                name = dice.choice("aaabo")
                kind = events.OFFER if name == "o" else events.POST
                post(job, rank, name, members, (dice.random() < 0.1,), kind, (rank, len(made[rank])))
            elif joins[rank]:
                joins[rank] = made[rank].append("join")
                job.send(rank, events.POST, events.JOIN, ("join", {}, ()))
            elif rank not in left:
                left.add(rank)
                job.send(rank, events.LEAVE, note="has left.")
            elif len(left) == size:
                break
        assert len(left) == size, seed
        ran, expected = Counter(), {}
        for rank, told in enumerate(job.settle()):
            assert told.count((decisions.LEFT, 0, None)) == 1
            seen.update(verb for verb, _, _ in told)
            for verb, serial, detail in told:
                if verb == MISMATCH:
                    assert "ranks disagree" in reports.mismatch(*detail, {}, ["node"] * size)
                if verb == decisions.STAND_IN or (verb == RUN and made[rank][serial - 1] != "join"):
                    members, packed = (
                        (made[rank][serial - 1], detail) if serial else (detail[0][0], detail[2])
                    )
                    call = frozenset(notes.unpack(packed, members or range(size)).values())
                    ran[call], expected[call] = ran[call] + 1, len(members or range(size))
        assert ran == expected, seed
    assert min(seen[verb] for verb in (*OUTCOMES, decisions.STAND_IN)) > 20


@both_ways
@pytest.mark.parametrize("seed", range(10))
class TestOnAnyLayout:
    def test_a_cycle_through_subgroups_is_a_deadlock_while_others_work(self, way, seed):
        job, _ = start(way, 4, seed)
        for rank, pair in {0: (0, 1), 1: (1, 2), 2: (0, 2)}.items():
            assert outcomes(job.settle()) == [[]] * 4
            post(job, rank, "x", pair)
            wait(job, rank)
        told = job.settle()
        assert outcomes(told) == [[DEADLOCK]] * 3 + [[]]
        (text,) = {detail for each in told for verb, _, detail in each if verb == DEADLOCK}
        assert all(f"train.py:{rank}" in text for rank in range(3)) and '"x" among ranks 1-2' in text

    def test_a_deadlock_waits_for_the_last_member_so_that_it_raises_too(self, way, seed):
        job, _ = start(way, 3, seed)
        for rank, name in enumerate("abb"):
            assert outcomes(job.settle()) == [[]] * 3
            post(job, rank, name)
            wait(job, rank)
        assert outcomes(job.settle()) == [[DEADLOCK]] * 3

    @pytest.mark.parametrize("resumes", [False, True])
    def test_a_rank_with_other_threads_or_that_resumed_is_not_deadlocked(self, way, seed, resumes):
        job, _ = start(way, 2, seed)
        post(job, 0, "a")
        wait(job, 0, alone=resumes)
        if resumes:
            job.send(0, events.RESUME)
        job.settle()
        post(job, 1, "b")
        wait(job, 1)
        assert outcomes(job.settle()) == [[], []]

    def test_a_wait_for_a_finished_call_does_not_count_for_the_next(self, way, seed):
        job, _ = start(way, 2, seed)
        for rank in (0, 0, 1):
            post(job, rank, None)
        wait(job, 0, calls_since=1)
        post(job, 1, "b")
        wait(job, 1)
        assert outcomes(job.settle()) == [[RUN], [RUN]]

    @pytest.mark.parametrize("cause", ["another call", "leaving", "cancelling"])
    def test_an_offer_gives_way(self, way, seed, cause):
        job, _ = start(way, 2, seed)
        post(job, 0, "a", kind=events.OFFER)
        wait(job, 0)
        if cause == "another call":
            post(job, 1, "b")
            wait(job, 1, alone=False)
        else:
            job.send(1, events.LEAVE) if cause == "leaving" else job.send(0, events.CANCEL, note=[0])
        assert outcomes(job.settle()) == [[DROPPED], []]

    def test_a_cancel_drops_only_the_offer_of_its_own_rank(self, way, seed):
        job, _ = start(way, 4, seed)
        for rank in range(3):
            post(job, rank, "a", kind=events.OFFER)
        job.settle()
        for rank in (0, 1):
            job.send(rank, events.CANCEL, note=[0])
        assert outcomes(job.settle()) == [[DROPPED], [DROPPED], [], []]
        for rank in (0, 1, 3):
            post(job, rank, "a", kind=events.OFFER)
        assert outcomes(job.settle()) == [[DROPPED, RUN], [DROPPED, RUN], [RUN], [RUN]]

    def test_groups_that_share_a_name_keep_their_sends_apart(self, way, seed):
        job, _ = start(way, 4, seed)
        for rank in (0, 2):
            key = (rank, rank + 1), "to 0" + events.ANY_SOURCE, None
            job.send(rank, events.RECV_ANY, key, (events.P2P, {}, ()))
        for rank in (1, 3):
            job.settle()
            job.send(rank, events.POST, ((rank - 1, rank), "to 0", None), (events.P2P, {}, ()))
        met = [[set(packed) for verb, _, packed in told if verb == RUN] for told in job.settle()]
        assert met == [[{0, 1}], [{0, 1}], [{2, 3}], [{2, 3}]]

    def test_a_call_that_nobody_waits_for_ends_when_a_member_leaves(self, way, seed):
        job, _ = start(way, 4, seed)
        post(job, 1, "a")
        job.send(3, events.LEAVE, note="has left.")
        assert (ORPHANED, 1, (3, "has left.")) in job.settle()[1]

    def test_a_rank_learns_exactly_who_has_yet_to_make_its_call(self, way, seed):
        job, _ = start(way, 6, seed)
        for rank in (0, 2, 2, 3):
            post(job, rank, "a")
        job.send(5, events.POST, events.JOIN, ("join", {}, ()))
        job.settle()
        job.send(2, events.ASK, note=[1])
        job.send(2, events.ASK, note=[0])
        answers = [each[1:] for each in job.settle()[2] if each[0] == decisions.MISSING]
        assert answers == [(1, [1, 4]), (2, [0, 1, 3, 4])]


@both_ways
def test_each_send_goes_to_one_recv_and_those_of_a_sender_stay_in_order(way):
    spec = events.P2P, {}, ()
    for seed in range(200):
        job, dice = start(way, 4, seed)
        senders = dice.choices([1, 2, 3], k=8)
        dice.shuffle(ranks := senders + [0] * 8)
        for at, rank in enumerate(ranks):
            key = ((0, rank), "to 0", None) if rank else (None, "to 0" + events.ANY_SOURCE, None)
            job.send(rank, events.POST if rank else events.RECV_ANY, key, spec, note=at)
            job.settle() if seed % 2 else job.step()
        told = job.settle()
        assert outcomes(told) == [[RUN] * ranks.count(rank) for rank in range(4)]
        pairs = [notes.unpack(packed, ()) for verb, _, packed in told[0] if verb == RUN]
        assert [pair[0] for pair in pairs] == [at for at, rank in enumerate(ranks) if not rank]
        taken = [pair[max(pair)] for pair in pairs]
        assert sorted(taken, key=ranks.__getitem__) == sorted(sorted(taken), key=ranks.__getitem__)
        assert len(set(taken)) == 8
        if seed % 2 and ranks[0] == 0:  # where the order of arrival is known, the oldest send goes first
            assert taken == sorted(taken)


def test_numbers_are_folded_in_one_order_however_they_arrive():
    rows, hosts = (
        [[random.Random(rank).random() * 10.0**rank] for rank in range(7)],
        [[0, 3], [1, 2, 6], [4, 5]],
    )
    for operation in ("sum", "min", "max"):
        want = notes.fold(operation, [notes.fold(operation, [rows[rank] for rank in host]) for host in hosts])
        assert want == [
            pytest.approx({"sum": sum, "min": min, "max": max}[operation](row for (row,) in rows))
        ]
        assert all(
            math.isnan(notes.fold(operation, each)[0]) for each in itertools.permutations([[1], [math.nan]])
        )
        for seed in range(30):
            job = Monitors(hosts, random.Random(seed))
            for rank, row in enumerate(rows):
                post(job, rank, "loss", kind=events.FOLD, note=(operation, row))
            assert job.settle() == [[(RUN, 1, (operation, want))]] * 7


def traffic(hosts, members, tensors=1):
    """The sizes of the messages between each host and the sequencer, for a call that is made again."""
    job = Monitors([[*range(first, first + 4)] for first in range(0, 4 * hosts, 4)], random.Random(0))
    job._dice.random = lambda: 0.9  # no timer fires
    for _ in range(2):
        job.traffic.clear()
        for rank in members or range(job.size):
            spec = "allreduce", {}, (("float32", "cpu", (1,)),) * tensors
            job.send(rank, events.POST, (members, "allreduce", "gradients"), spec, note="the same on all")
        while job.step():
            pass
    return {host: [*map(len, messages)] for host, messages in job.traffic.items()}


def test_a_host_sends_one_record_and_gets_one_verdict_whose_sizes_do_not_grow():
    small = traffic(2, None)[4]
    assert len(small) == 2 and sum(small) < 128
    assert [*traffic(64, None, tensors=300).values()] == [small] * 64


def test_only_hosts_with_a_member_hear_of_a_call_and_one_host_needs_no_sequencer():
    assert set(traffic(4, (4, 5, 13))) == {4, 12}
    assert traffic(4, (4, 5, 7)) == {}


def test_a_relay_forgets_old_tags_but_not_that_of_an_open_recv_from_any_rank():
    job, spec = Monitors([[0], [1, 2]], random.Random(0)), (events.P2P, {}, ())
    for tag in range(1100):
        job.send(1, events.RECV_ANY, (None, f"tag {tag}{events.ANY_SOURCE}", None), spec)
        if tag:
            job.send(2, events.POST, ((1, 2), f"tag {tag}", None), spec)
        while job.step():
            pass
    job.send(2, events.POST, ((1, 2), "tag 0", None), spec)
    assert outcomes(job.settle()) == [[], [RUN] * 1100, [RUN] * 1100]
    assert len(job.relays[1]._wildcard_spaces) < 100


def test_the_first_rank_to_leave_is_blamed_and_not_one_that_left_over_it():
    job = Monitors([[0], [1], [2, 3]], random.Random(0))
    job.send(1, events.LEAVE, note="has left.")
    post(job, 2, "a", (1, 2))
    job.settle()
    job.send(2, events.LEAVE, note="has left after an error.")
    job.settle()
    post(job, 3, "b")
    assert (ORPHANED, 1, (1, "has left.")) in job.settle()[3]


def test_groups_within_a_host_outlive_the_sequencer():
    job = Monitors([[0], [1, 2]], random.Random(0))
    for rank in (1, 2):
        post(job, rank, "a")
    job.settle()
    job.relays[1].on_sequencer_lost()
    for rank in (1, 2):
        post(job, rank, "b", (1, 2))
        post(job, rank, "c")
    for told in job.settle()[1:]:
        assert {serial: verb for verb, serial, _ in told if serial} == {1: ORPHANED, 2: RUN, 3: ORPHANED}


@pytest.mark.parametrize(
    ("shape_of", "wanted"), [(lambda rank: rank == 3, "rank 3 (node0)  "), (lambda rank: rank, "988 more")]
)
def test_a_report_on_a_thousand_ranks_fits_a_screen(shape_of, wanted):
    job = Monitors([[*range(first, first + 4)] for first in range(0, 1000, 4)], random.Random(0))
    for relay in [*job.relays.values()][1:]:
        relay._down = lambda *_: None  # each would get the same
    for rank in range(1000):
        post(job, rank, "a", shape=(shape_of(rank),))
    ((verb, _, detail),) = job.settle()[0]
    text = reports.mismatch(*detail, {}, [f"node{rank // 4}" for rank in range(1000)])
    assert verb == MISMATCH and wanted in text and len(text.splitlines()) <= 15
