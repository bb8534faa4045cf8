"""What is said and when, with no process and no sleep."""

import math
import random

import pytest

from rondel.cli import status
from rondel.health import rank_status, stalls

HOSTS = [f"node{rank // 8}" for rank in range(1000)]


def rank_in(state, *calls, share=0.5, step=7, line=1):
    stack = [("/a/train.py", line + depth, f"level{depth}") for depth in range(40)]
    return {"state": state, "step": step, "waiting_share": share, "calls": list(calls), "stack": stack}


def call(name="allreduce", seconds=60, members=range(2)):
    return {
        "key": f"{name}{members}",
        "call": name,
        "line": "train.py:88",
        "members": rank_status.as_ranges(members),
        "seconds": seconds,
    }


@pytest.mark.parametrize("delays", [[0], [0, 10, 25, 50]], ids=["one rank waits", "ranks come one by one"])
def test_a_stall_is_reported_at_the_warning_time_at_each_doubling_and_at_the_shutdown_time(delays):
    reports, last = [0], -math.inf
    for now in range(551):
        waited = now if now < 150 else now - 150  # the first stall ends, and another begins
        if any(stalls.due(waited - delay, now - last, reports[-1], 60, 400) for delay in delays):
            reports.append(waited)
            last = now
    assert reports[1:] == [60, 120, 60, 120, 240, 400]


def test_a_stall_that_has_just_ended_is_not_reported():
    assert not stalls.examine([rank_in("waiting", call(seconds=0.1)), rank_in("running")], HOSTS[:2], 60, 60)


def test_the_network_is_not_blamed_for_a_rank_that_has_just_arrived():
    ranks = [rank_in("waiting", call()), rank_in("waiting", call(seconds=0.1))]
    assert not stalls.examine(ranks, HOSTS[:2], 60, 60)


def test_the_end_of_a_chain_of_waits_is_blamed():
    ranks = [
        rank_in("waiting", call(members=(0, 1))),
        rank_in("waiting", call(members=(1, 2))),
        rank_in("running"),
    ]
    found = stalls.examine([*ranks, rank_in("running")], HOSTS[:4], 60, 60)
    assert found.fault[0] == 2
    assert "for rank 1\n" in found.text and "rank 3" not in found.text


def test_a_rank_that_has_joined_is_not_missing():
    calls = call(members=range(3)), call("join", 1, range(3))
    ranks = [*(rank_in("waiting", each) for each in calls), rank_in("running")]
    assert rank_status.awaited(ranks, HOSTS[:3], 30)[0][1] == [2]


def test_a_stopped_rank_that_is_no_member_is_blamed_if_no_member_is_missing():
    waiting = rank_in("waiting", call(members=(1, 2)))
    assert stalls.examine([rank_status.blank("stopped"), waiting, waiting], HOSTS[:3], 60, 60).fault[0] == 0


def test_across_hosts_a_stopped_rank_outside_the_group_is_not_blamed():
    waiting = rank_in("waiting", call(members=(0, 1)))
    found = stalls.examine([waiting, waiting, rank_status.blank("stopped")], ["a", "b", "b"], 60, math.inf)
    assert "the network" in found.text and "rank 2" not in found.text


def test_with_nobody_missing_the_network_is_named():
    found = stalls.examine([rank_in("waiting", call())] * 2, HOSTS[:2], 60, math.inf)
    assert "the network" in found.text and not found.fault


def test_any_group_survives_as_ranges_and_a_regular_one_is_short():
    draw = random.Random(0)
    for ranks in (tuple(draw.sample(range(12), draw.randint(1, 12))) for _ in range(500)):
        assert tuple(rank for run in rank_status.as_ranges(ranks) for rank in range(*run)) == ranks
    assert rank_status.as_ranges(tuple(range(3, 1024, 8))) == [[3, 1027, 8]]


@pytest.mark.parametrize("missing", [1, 8, 500, 999])
def test_a_thousand_ranks_fit_a_screen(missing):
    draw = random.Random(missing)
    calls = [call(f"call{draw.randrange(30)}", members=range(1000)) for _ in HOSTS]
    ranks = [rank_in("waiting", each, share=draw.random()) for each in calls]
    for rank in (late := draw.sample(range(1000), missing)):
        ranks[rank] = rank_in("running", step=draw.randrange(50), line=draw.randrange(50))
    found = stalls.examine(ranks, HOSTS, 60, 60)
    assert found.fault[0] == min(late)
    job = {"command": "train.py", "launcher": "srun", "started": 0, "hosts": HOSTS, "ranks": ranks}
    for text in found.text, status.describe(job, 1, stacks=False, every=False):
        assert len(text.split("\n")) <= 50 and max(map(len, text.split("\n"))) <= 200, text


@pytest.mark.parametrize(
    ("shares", "want"), [([0.5, 0.02], [1]), ([0.1, 0.12, 0.05], []), ([0.6, 0.1, 0.7, 0.65, 0.2], [1, 4])]
)
def test_a_straggler_waits_clearly_less_than_most(shares, want):
    assert rank_status.stragglers([rank_in("running", share=share) for share in shares], HOSTS) == want
