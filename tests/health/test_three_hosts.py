"""What only a third host shows: links and groups that the first host is no part of."""

import re
import signal

import pytest

from cluster import or_skip
from health.jobs import Job

THREE = ["node1", "node2", "node3"]
FOUR = ["node1", "node2", "node2", "node3"]
CUT = "is cut off from node2: their hosts have not reached each other for 3 s, though both reach node1."


@pytest.fixture(scope="module")
def waiting(_site):
    """Jobs that need no action of a test, and do their waiting together."""
    if not _site.cluster:
        pytest.skip("three hosts need the test cluster")
    with _site.sweeping() as site:
        jobs = {rank: Job(site, "backend", FOUR, "times out", rank) for rank in (0, 1)}
        for scene in ("rank 0 calls os._exit(0)", "dies after rank 0"):
            jobs[scene] = Job(site, "backend", THREE, scene, 2)
        yield jobs | {"starts again": Job(site, "horovod", THREE, "starts again", 0)}


def test_a_group_goes_on_without_rank_0_and_its_host_and_takes_no_memory_outside(two_hosts, waiting):
    job = Job(two_hosts, "backend", FOUR, "groups", 0)
    job.say("begin warming")
    job.expect("GIL held")
    processes = [each for each in job.processes() if each.name().startswith("python")]
    assert len(processes) == 4 + 3
    before = [each.memory_full_info().uss for each in processes]
    for stage in ("near", "far"):  # each makes 16 MB of calls
        job.say(f"begin {stage}")
        job.expect(f"end {stage}", 2)
    growth = [each.memory_full_info().uss - size for each, size in zip(processes, before, strict=True)]
    assert max(growth) < 4 << 20, growth
    head = job.processes_on("node1")
    for process in head:
        process.send_signal(signal.SIGSTOP)
    job.say("begin stopped")
    job.expect("end stopped", 2)
    for process in head:
        process.send_signal(signal.SIGCONT)
    assert not any(job.finish()) and not job.said(), job.output()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_timeout_names_exactly_the_missing_ranks(waiting, rank):
    job = waiting[rank]
    assert all(job.finish()), job.output()
    (said,) = job.said()
    assert re.match(rf"{re.escape(job.name)} timed out after 2 s in .*, waiting for ranks 2-3\. ", said)


def test_a_rank_that_exits_without_finishing_fails_no_call_between_other_hosts(waiting):
    job = waiting["rank 0 calls os._exit(0)"]
    assert not any(job.finish()) and "delivered 1\n" in job.output() and not job.said(), job.output()


def test_a_death_after_rank_0_has_finished_ends_the_job(waiting):
    job = waiting["dies after rank 0"]
    assert job.finish() == [0, -signal.SIGTERM, -signal.SIGKILL], job.output()
    (said,) = job.said()
    assert re.match(rf"{re.escape(job.name)} (was killed|has died)", said)


def test_rank_0_starts_the_next_job_while_others_are_in_the_last(waiting):
    job = waiting["starts again"]
    assert not any(job.finish()) and not job.said(), job.output()


def test_the_death_of_a_monitor_ends_the_job(two_hosts, waiting):
    jobs = [Job(two_hosts, "horovod", THREE, "loops", rank) for rank in (0, 2)]
    for job in jobs:
        job.expect("looping", 3)
        (monitor,) = (each for each in job.processes_on(job.hosts[job.culprit]) if "-S" in each.cmdline())
        monitor.kill()
    for job in jobs:
        assert all(job.finish()) and job.blamed() == {job.culprit}, job.output()
        assert f"{job.name} has lost its host's monitor process." in job.output()


def test_a_cut_link_ends_the_job_and_names_both_hosts_but_a_slow_one_does_not(two_hosts, waiting):
    job, cluster = (
        Job(two_hosts, "backend", THREE, "transfers", 0, RONDEL_HEARTBEAT_SECONDS=3),
        two_hosts.cluster,
    )
    job.expect("delivered 1000")
    with or_skip(cluster.shaped("node2", rate="7mbit")):  # for over 4.5 s
        job.say("link is slow")
        job.expect(f"delivered {1 << 20}|ended")
    assert "ended" not in job.output(), job.output()
    with cluster.link_cut("node2", "node3"):
        job.say("link is cut")
        assert all(job.finish()), job.output()
    assert job.said() == [f"rank 2 (node3) {CUT}"], job.output()
    assert job.output().count(f"PeerError: rank 2 (node3) {CUT}") == 3, job.output()


def test_once_a_finished_first_host_is_cut_off_only_calls_between_hosts_fail(two_hosts, waiting):
    job = Job(two_hosts, "backend", FOUR, "outlives a cut", 0, RONDEL_HEARTBEAT_SECONDS=3)
    job.expect("rank 0 finished")
    with two_hosts.cluster.link_down("node1"):
        job.say("link is down")
        assert not any(job.finish()), job.output()
    assert len(job.caught()) == 3, job.output()
    for text in job.caught():
        assert re.match(r"rank 0 \(node1\) has finished, but is cut off: node[23] has not heard", text)
