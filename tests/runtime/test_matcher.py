import random

import pytest

from rondel.runtime import events, reports
from rondel.runtime.events import Event
from rondel.runtime.matcher import Matcher, Outcome


def key(name, members=None):
    return members, "allreduce", name


def post(name, members=None, shape=(1,), kind=events.POST):
    return Event(kind, key(name, members), ("allreduce", {}, (("float32", "cpu", shape),)))


def wait(name, members=None, alone=True, calls_since=0):
    return Event(events.WAIT, key(name, members), note=(calls_since, alone, "train.py:1"))


def verdicts(size, log):
    matcher = Matcher(range(size))
    return [(v.outcome, sorted(v.requests)) for rank, event in log for v in matcher.feed(rank, event)]


@pytest.mark.parametrize("seed", range(200))
def test_a_right_program_runs_each_call_once_under_any_schedule(seed):
    dice = random.Random(seed)
    size = dice.randint(1, 6)
    calls = [
        (dice.choice("ab"), tuple(sorted(dice.sample(range(size), dice.randint(1, size))))) for _ in range(12)
    ]
    todo = {rank: [n for n, (_, members) in enumerate(calls) if rank in members] for rank in range(size)}
    blocking = {(rank, n): dice.random() < 0.6 for rank in todo for n in todo[rank]}
    matcher, blocked, ran = Matcher(range(size)), {}, []
    while len(ran) < len(calls):
        rank = dice.randrange(size)
        if rank in blocked and blocked[rank] not in ran:
            results = matcher.feed(rank, wait(*calls[blocked[rank]]))
        elif todo[rank]:
            number = todo[rank].pop(0)
            if blocking[rank, number]:
                blocked[rank] = number
            event = events.decode(events.encode(*post(*calls[number], shape=(number,))))
            results = matcher.feed(rank, event, number)
        else:
            continue
        for outcome, requests in results:
            (number,) = {request.token for request in requests.values()}
            assert outcome is Outcome.RUN and tuple(sorted(requests)) == calls[number][1]
            ran.append(number)
    assert sorted(ran) == list(range(len(calls))) and not matcher.open and not matcher.waiting


@pytest.mark.parametrize("seed", range(200))
def test_any_blocking_program_ends(seed):
    dice = random.Random(seed)
    size = dice.randint(2, 5)
    todo = {rank: dice.choices("aab", k=dice.randint(0, 5)) for rank in range(size)}
    matcher, blocked = Matcher(range(size)), {}
    for _ in range(5000):
        rank = dice.randrange(size)
        if rank in blocked:
            event = wait(blocked[rank])
        elif todo[rank]:
            blocked[rank] = todo[rank].pop()
            event = post(blocked[rank], shape=(dice.random() < 0.1,))
        else:
            event = Event(events.LEAVE, note="has left.")
        for verdict in matcher.feed(rank, event):
            for each in verdict.requests:
                del blocked[each]
        if len(matcher.left) == size:
            return
    pytest.fail(f"stuck: {blocked}")


def test_a_cycle_through_subgroups_is_a_deadlock_while_others_work():
    pairs = {0: (0, 1), 1: (1, 2), 2: (0, 2)}
    log = [(rank, step("x", pair)) for rank, pair in pairs.items() for step in (post, wait)]
    assert verdicts(4, log[:-1]) == []
    assert verdicts(4, log) == [(Outcome.DEADLOCK, [0, 1, 2])]


def test_a_deadlock_waits_for_the_last_member_so_that_it_raises_too():
    log = [(rank, step(name)) for rank, name in enumerate("abb") for step in (post, wait)]
    assert verdicts(3, log[:-1]) == []
    assert verdicts(3, log) == [(Outcome.DEADLOCK, [0, 1, 2])]


def test_a_rank_with_other_threads_or_that_resumed_is_not_deadlocked():
    start = [(0, post("a")), (1, post("b"))]
    assert verdicts(2, [*start, (0, wait("a", alone=False)), (1, wait("b"))]) == []
    assert verdicts(2, [*start, (0, wait("a")), (0, Event(events.RESUME)), (1, wait("b"))]) == []


def test_a_wait_for_a_finished_call_does_not_count_for_the_next():
    log = [(0, post(None)), (0, post(None)), (1, post(None)), (0, wait(None, calls_since=1))]
    assert verdicts(2, [*log, (1, post("b")), (1, wait("b"))]) == [(Outcome.RUN, [0, 1])]


def test_an_offer_gives_way():
    offer = (0, post("a", kind=events.OFFER))
    stuck = [offer, (0, wait("a")), (1, post("b")), (1, wait("b", alone=False))]
    assert verdicts(2, stuck) == [(Outcome.DROPPED, [0])]
    assert verdicts(2, [offer, (1, Event(events.LEAVE))]) == [(Outcome.DROPPED, [0])]
    assert verdicts(2, [offer, (0, Event(events.CANCEL, key("a"), note=0))]) == [(Outcome.DROPPED, [0])]


def test_a_report_on_a_thousand_ranks_fits_a_screen():
    hosts = [f"node{rank // 4}" for rank in range(1000)]
    for shape_of, wanted in [(lambda rank: rank == 3, "rank 3 (node0)  "), (lambda rank: rank, "988 more")]:
        matcher = Matcher(range(1000))
        (verdict,) = [
            v for rank in range(1000) for v in matcher.feed(rank, post("a", shape=(shape_of(rank),)))
        ]
        text = reports.mismatch(verdict.requests, {}, hosts)
        assert wanted in text and len(text.splitlines()) <= 15


@pytest.mark.parametrize("seed", range(100))
def test_each_send_goes_to_one_recv_and_a_recv_from_any_rank_takes_the_oldest(seed):
    dice, matcher, spec = random.Random(seed), Matcher(range(4)), (events.P2P, {}, ())
    senders = dice.choices([1, 2, 3], k=8)
    log = [(sender, Event(events.POST, ((0, sender), "to 0", None), spec)) for sender in senders]
    log += [(0, Event(events.RECV_ANY, (None, "to 0" + events.ANY_SOURCE, None), spec))] * 8
    dice.shuffle(log)
    found = [verdict for at, (rank, event) in enumerate(log) for verdict in matcher.feed(rank, event, at)]
    assert all(outcome is Outcome.RUN and len(requests) == 2 for outcome, requests in found)
    for taken, side in [(min, (0,)), (max, (1, 2, 3))]:
        tokens = [requests[taken(requests)].token for _, requests in found]
        assert tokens == [at for at, (rank, _) in enumerate(log) if rank in side]
    assert not matcher.open
