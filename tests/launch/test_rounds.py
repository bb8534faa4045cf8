"""Restarts, the grace time and elastic rounds, with ranks that need no torch."""

import json
import math
import os
import sys

import pytest

import horovod
from rondel.launch.discovery import Blacklist, choose
from rondel.launch.elastic import Worker, in_rank_order
from rondel.launch.hosts import Host

PYTHON = sys.executable
FAIL_TWICE = """
    restarts = int(os.environ["RONDEL_RESTART_COUNT"])
    stale = store.get(["cause", "mark"])
    meet()
    print(json.dumps([restarts, stale, os.environ["RONDEL_SECRET"]]))
    breed()
    meet("again")
    store.set("mark", 1)
    if rank == 1 and restarts < 2:
        store.set("cause", {"rank": 1, "text": "has left."})
        sys.exit(3)
    time.sleep(600 * (restarts < 2))
"""
# Rank 1 fails in each round; the others then ask for the next.
SHRINK = """
    from rondel.bootstrap import elastic_client
    while True:
        place, round_store, _ = elastic_client.join()
        elastic_client.trained = True
        if place.rank == 1:
            sys.exit(3)
        round_store.get(["abandoned"], 60)
"""


def test_a_restart_has_one_count_on_all_hosts_and_nothing_of_the_last_attempt(cluster, script):
    run = "rondel", "run", "-H", "node1,node2", "--max-restarts", 2
    result = cluster.run("node1", *run, "python", script(FAIL_TWICE), check=True)
    seen = sorted(json.loads(line.partition(":")[2]) for line in result.stdout.splitlines())
    assert [each[:2] for each in seen] == [[restarts, {}] for restarts in (0, 0, 1, 1, 2, 2)]
    assert len({each[2] for each in seen}) == 3
    assert not cluster.leftovers()


def test_the_last_attempt_gives_the_status_and_the_log_keeps_all(launcher):
    line = "echo $RONDEL_RESTART_COUNT; exit $((5 + RONDEL_RESTART_COUNT))"
    result = launcher.run("-np", 1, "--max-restarts", 1, "--output-filename", "log", "sh", "-c", line)
    assert (result.returncode, result.stderr.count("restart 1 of 1")) == (6, 1)
    assert (launcher.directory / "log/rank.0/stdout").read_text() == "[0]<stdout>:0\n[0]<stdout>:1\n"
    assert "restart" not in launcher.run("-np", 1, "--max-restarts", 1, "pyhton").stderr


def test_a_job_that_computes_in_silence_is_not_hung(launcher, script):
    body = "end = time.monotonic() + 2.5\nwhile time.monotonic() < end: pass"
    assert (
        launcher.run("-np", 1, "--stall-check-shutdown-time-seconds", 1, PYTHON, script(body)).returncode == 0
    )


def test_ranks_have_the_grace_time_and_no_more(launcher, script):
    body = """
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(600 * rank), print("saved"), sys.exit()))
        meet()
        print("up")
        time.sleep(600)
    """
    job = launcher.start("-np", 2, "--grace-time", 2, "--max-restarts", 1, PYTHON, script(body))
    job.stdout.readline()
    job.terminate()
    out, err = job.communicate(timeout=60)
    assert (job.returncode, out.count("saved")) == (143, 1)
    assert (
        err
        == "rondel: the job was ended by SIGTERM. rank 1 did not end within 2 s (--grace-time allows more).\n"
    )


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        (
            ["--min-np", 2],
            3,
            "1 of the 2 slots that it needs are there.\nrank 1 on localhost exited with status 3",
        ),
        (["--min-np", 1, "--reset-limit", 1], 3, "it needs another reset, but --reset-limit is 1."),
        (
            ["--host-discovery-script", "echo localhost", "--elastic-timeout", 0.1],
            1,
            "after 0.1 s, 1 of the 3",
        ),
        (["--host-discovery-script", "echo no >&2; false"], 1, "failed: it exited with status 1. no"),
        (["--host-discovery-script", "echo a:b"], 1, "failed: line 1: 'a:b' has 'b' slots"),
    ],
)
def test_an_elastic_job_that_cannot_go_on_says_why(launcher, script, flags, status, said):
    result = launcher.run("-np", 3, *flags, PYTHON, script(SHRINK))
    assert (result.returncode, said in result.stderr) == (status, True), result.stderr


def test_a_failure_in_the_last_round_fails_the_job_though_others_finish(launcher, script):
    body = "from rondel.bootstrap import elastic_client; sys.exit(4 * elastic_client.join()[0].rank)"
    assert launcher.run("-np", 2, "--min-np", 1, PYTHON, script(body)).returncode == 4


def test_an_elastic_run_returns_the_results_of_its_first_ranks():
    def work():
        from rondel.bootstrap import elastic_client

        worker = os.environ["RONDEL_WORKER"]
        while elastic_client.join()[0].size > 3:
            assert worker != "0"
        return worker

    script = "echo localhost:9"
    assert horovod.run(work, min_num_proc=2, max_num_proc=3, host_discovery_script=script) == ["0", "1"]
    assert horovod.run(work, num_proc=4, min_num_proc=2) == ["1", "2"]


def test_a_cooldown_doubles_up_to_its_limit_and_frees_a_hosts_slots_together():
    blacklist = Blacklist((2, 20))
    for now, (least, most) in enumerate([(4, 6), (8, 10), (16, 18), (20, 20)]):
        seconds = blacklist.add("a", 0, 100 * now)
        assert least <= seconds <= most
    blacklist.add("a", 2, 310)
    assert [blacklist.bars(("a", slot), 319) for slot in range(3)] == [True, False, True]
    assert not any(blacklist.bars(("a", slot), 320) for slot in range(3))
    assert Blacklist(None).add("a", None, 0) == math.inf


def test_slots_in_use_are_kept_before_new_ones():
    listed = [Host("new", 2), Host("old", 2), Host("new", 2)]
    assert choose(listed, ("new", 0).__eq__, {("old", 1)}, 2) == [("old", 1), ("new", 1)]


def test_rank_0_holds_the_state_and_a_refilled_slot_keeps_its_local_rank():
    old = [Worker(1, ("a", 1), "a", trained=True), Worker(2, ("b", 0), "b", trained=True)]
    new = Worker(3, ("a", 0), "a")
    assert in_rank_order([*old, new]) == [old[1], new, old[0]]
    assert in_rank_order([new, old[0]]) == [old[0], new]
