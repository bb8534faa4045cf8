"""Every fault under every launcher, on three hosts. It takes minutes, so only `make faults` runs it."""

import re

import pytest

from health.jobs import line_of
from health.launchers import LAUNCHERS, Launched, check_delivery, check_disagreements
from health.test_matrix import DEATHS, HANGS, STALLS
from health.test_three_hosts import CUT

CULPRITS = [("horovod", 0), ("backend", 2)]
LIMITS = {"HOROVOD_STALL_CHECK_TIME_SECONDS": 4, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": 4}
# What `rondel run` says in place of a monitor.
OWN_WORDS = "exited with status|raised an exception|was killed by SIGKILL"


@pytest.fixture
def launch(cluster, warm, tmp_path):
    def start(*arguments, cold=(), **env):
        return [Launched(cluster, warm, tmp_path, name, arguments, name in cold, **env) for name in LAUNCHERS]

    yield start
    assert cluster.leftovers() == []


def blamed(job):
    return {int(rank) for rank in re.findall(r"PeerError: rank (\d)", job.output())}


@pytest.mark.parametrize(("door", "culprit"), CULPRITS)
@pytest.mark.parametrize("scene", DEATHS)
def test_a_death_ends_the_job_and_is_named_once(launch, scene, door, culprit):
    host = f"node{culprit + 1}"
    # A torchrun whose ranks have all exited with 0 waits five minutes for those of the other hosts.
    for job in launch(door, scene, culprit, KILL="--kill-on-bad-exit" * ("0" in scene)):
        assert job.finish(), job.output()
        named = rf"\({host}\) ({DEATHS[scene]}|has died)"
        named = f"on {host} ({OWN_WORDS})" if job.launcher == "rondel run" else named
        said = re.findall(r"rondel: (rank \d .*)", job.output())
        assert len(said) == 1 and re.match(f"rank {culprit} {named}", said[0]), job.output()
        assert blamed(job) <= {culprit}, job.output()


@pytest.mark.parametrize(("door", "culprit"), CULPRITS)
@pytest.mark.parametrize("scene", STALLS)
def test_a_stall_is_reported_with_the_stack_and_ends_the_job(launch, scene, door, culprit):
    state, comment = STALLS[scene]
    for job in launch(door, scene, culprit, cold=["rondel run"] * (scene == "is stopped"), **LIMITS):
        assert job.finish(), job.output()
        stack = rf"(?s)rank {culprit} \(node{culprit + 1}\) {state}.*line {line_of(comment)}, .*job ends"
        assert re.search(stack, job.output()) and blamed(job) <= {culprit}, job.output()


@pytest.mark.parametrize("scene", HANGS)
def test_an_idle_job_is_reported_with_the_stacks_and_ends(launch, scene):
    state, comment = HANGS[scene]
    for job in launch("horovod", scene, 0, **LIMITS):
        assert job.finish(), job.output()
        assert re.search(rf"(?s)ranks 0-2 {state}.*line {line_of(comment)}, .*job ends", job.output())


@pytest.mark.parametrize(("door", "culprit"), CULPRITS)
def test_every_rank_is_told_of_a_mismatch_and_a_deadlock(launch, door, culprit):
    for job in launch(door, "mismatch+deadlock", culprit):
        assert job.finish() == 0, job.output()
        check_disagreements(job, door, culprit)


@pytest.mark.parametrize("scene", ["rank 0 destroys its group", "rank 0 exits"])
def test_the_others_send_and_receive_after_rank_0_has_finished(launch, scene):
    for job in launch("backend", scene, 0, cold=LAUNCHERS):
        check_delivery(job)


def test_a_cut_link_ends_the_job_and_names_both_hosts(launch, cluster):
    jobs = launch("horovod", "gathers", 0, RONDEL_HEARTBEAT_SECONDS=3)
    for job in jobs:
        job.expect("looping", 3)
    with cluster.link_down("node2", "ib0"), cluster.link_cut("node2", "node3"):
        for job in jobs:
            assert job.finish(), job.output()
            assert re.search(rf"rondel: rank 2 (\(node3\)|on node3) {CUT}", job.output()), job.output()
