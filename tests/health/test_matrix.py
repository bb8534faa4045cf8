"""Each fault, through each door, on one host and on two. `finish` checks that no process or file is left."""

import contextlib
import re
import signal
import time

import psutil
import pytest

from health.jobs import Job, line_of
from rondel.errors import name_ranks

DOORS = ("horovod", "backend")
DEATHS = {
    "raises": "raised ValueError: bad batch|has left after ValueError: bad batch",
    "raises and cleans up": "raised ValueError: bad batch|has left after ValueError: bad batch",
    "raises beside a thread": "raised ValueError: bad batch",
    "exits with 0": "has left",
    "exits with 3": "exited with status 3|has left",
    "calls os._exit(0)": "has exited with status 0",
    "is killed": "was killed by SIGKILL|has died without an exception",  # the second before Linux 6.15
}
STALLS = {
    "is stopped": ("is stopped", "stops"),
    "is stuck": ("is running outside rondel", "dawdles"),
    "holds the GIL": ("is not answering", "holds the GIL"),
}
HANGS = {
    "sleeps": ("are running outside rondel", "sleeps"),
    "all hold the GIL": ("are not answering", "holds the GIL"),
}
BUSY = ("computes", "prints", "paces")  # no faults
WARN = {"HOROVOD_STALL_CHECK_TIME_SECONDS": 0.5}
LIMITS = {"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": 4, "RONDEL_HEARTBEAT_SECONDS": 4}
# Each scene's variables, the longest scenes first.
SCENES = {
    **{scene: WARN | LIMITS for scene in (*HANGS, *STALLS)},
    **{
        scene: {"HOROVOD_STALL_CHECK_TIME_SECONDS": 2, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": 2}
        for scene in BUSY
    },
    "slow": WARN,
    "survives": {},
    "outlasts": {"HOROVOD_ELASTIC": 1},
    "leaves by os exit": {},
    **{scene: {} for scene in DEATHS},
    "deadlock": WARN,
    "loops": {"HOROVOD_STALL_CHECK_TIME_SECONDS": 4, **LIMITS},
}


def cells(scene, hosts):
    """Door, hosts and culprit. On two hosts, that is a first rank, which has started the monitor."""
    turn = len(scene) % 2
    if scene in ("outlasts", "leaves by os exit"):
        return [(door, count, int(scene == "outlasts")) for door in DOORS for count in {1, hosts}]
    on_one = [("horovod", 1, turn), ("backend", 1, 1 - turn)]
    on_two = [("horovod", 2, 2 * turn), ("backend", 2, 2 - 2 * turn)]
    return on_one if hosts == 1 else on_one + on_two


@pytest.fixture(scope="module")
def matrix(_site, request):
    """The jobs of each scene that a chosen test needs. They start in turn, and do their waiting together."""
    chosen = [
        item.callspec.params.get("scene") for item in request.session.items if hasattr(item, "callspec")
    ]
    with _site.sweeping() as site:
        jobs = {}
        for scene in filter(chosen.__contains__, SCENES):
            jobs[scene] = [
                Job(site, door, hosts, scene, culprit, **SCENES[scene])
                for door, hosts, culprit in cells(scene, len(site.names))
            ]
            for job in jobs[scene]:
                job.expect("has begun|ended")
        yield jobs


@pytest.mark.parametrize("scene", ["loops"])
def test_a_suspended_job_goes_on_without_a_word(matrix, scene):
    for job in matrix[scene]:
        job.expect("looping", job.size)
    processes = [process for job in matrix[scene] for process in job.processes()]
    for number, pause in (signal.SIGSTOP, 4.5), (signal.SIGCONT, 0.5):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        time.sleep(pause)
    for job in matrix[scene]:
        job.say("enough")
    for job in matrix[scene]:
        assert not any(job.finish()) and not job.said(), job.output()


@pytest.mark.parametrize("scene", DEATHS)
def test_a_death_ends_the_job_and_is_named_once(matrix, scene):
    for job in matrix[scene]:
        codes, output = job.finish(), job.output()
        assert all(codes[rank] for rank in job.others), output
        assert len(job.said()) == 1, output
        assert re.match(f"{re.escape(job.name)} ({DEATHS[scene]})", job.said()[0]), output
        assert job.blamed() <= {job.culprit}, output


@pytest.mark.parametrize("scene", STALLS)
def test_a_stall_is_reported_with_the_stack_and_then_ends_the_job(matrix, scene):
    state, comment = STALLS[scene]
    # The stall outlasts the heartbeat time, and must not pass for a lost host.
    for job in matrix[scene]:
        assert all(job.finish()), job.output()
        output = job.output()
        assert output.count("so the job ends") == 1, output
        assert len(set(re.findall(r"ranks have waited for (\d+) s", output))) >= 2, output
        last = output.rpartition("rondel: ranks have waited")[2]
        row = rf"{name_ranks(job.others)} +allreduce +scenes.py:{line_of(f'{job.door} blocking')} +for rank"
        assert re.search(f"{row} {job.culprit}", last), output
        stack = rf"(?s){re.escape(job.name)} {state}.*line {line_of(comment)}, .*job ends"
        assert re.search(stack, last), output
        assert job.blamed() == {job.culprit}, output


@pytest.mark.parametrize("scene", HANGS)
def test_a_job_whose_ranks_are_all_idle_is_reported_with_the_stacks_and_ends(matrix, scene):
    state, comment = HANGS[scene]
    for job in matrix[scene]:
        assert all(job.finish()), job.output()
        said = job.said()
        assert len(said) >= 2 and all(text.startswith("no rank has computed") for text in said), job.output()
        stack = rf"(?s)ranks 0-{job.size - 1} .*{state}.*line {line_of(comment)}, .*so the job ends"
        assert re.search(stack, job.output().rpartition("rondel: ")[2]), job.output()


@pytest.mark.parametrize("scene", BUSY)
def test_a_job_in_which_a_rank_computes_prints_or_makes_calls_is_left_alone(matrix, scene):
    for job in matrix[scene]:
        assert not any(job.finish()) and not job.said(), job.output()


@pytest.mark.parametrize("scene", ["slow"])
def test_a_slow_rank_gets_a_warning_in_each_kind_of_wait_and_the_job_finishes(matrix, scene):
    for job in matrix[scene]:
        assert not any(job.finish()), job.output()
        stages = dict(re.findall(r"(?s)stage (\w+)(.*?)(?=stage |$)", job.output()))
        for stage, call in {"blocking": "blocking", "asynchronous": "posted", "polled": "posted"}.items():
            assert f"scenes.py:{line_of(f'{job.door} {call}')}  for rank {job.culprit}" in stages[stage], (
                stages
            )
            assert f"{job.name} is running outside rondel" in stages[stage], stages
        assert "broadcast" in stages["moving"], stages


@pytest.mark.parametrize("scene", ["deadlock"])
def test_ranks_in_different_calls_all_get_an_error_with_each_line(matrix, scene):
    for job in matrix[scene]:
        assert not any(job.finish()), job.output()
        assert len(job.caught()) == job.size, job.output()
        for text in job.caught():
            assert re.search(
                rf"rank {job.culprit} .*broadcast +scenes.py:{line_of(f'{job.door} other')}", text
            )
            assert re.search(rf"allreduce +scenes.py:{line_of(f'{job.door} blocking')}", text)


@pytest.mark.parametrize("scene", ["leaves by os exit"])
def test_the_peers_of_a_rank_that_has_finished_go_on(matrix, scene):
    for job in matrix[scene]:
        assert not any(job.finish()) and not job.said(), job.output()


@pytest.mark.parametrize("scene", ["survives", "outlasts"], ids=["the error is caught", "the job is elastic"])
def test_ranks_that_can_go_on_keep_their_processes(matrix, scene):
    for job in matrix[scene]:
        codes = job.finish()
        assert not any(codes[rank] for rank in job.others), job.output()
        blamed = [["rank", str(job.culprit)]] * len(job.others) if scene == "survives" else []
        assert [text.split()[:2] for text in job.caught()] == blamed


def test_an_exit_with_an_unknown_status_ends_the_job_only_if_the_rank_is_needed(two_hosts):
    unneeded, needed = (
        Job(two_hosts, "horovod", 2, scene, 1, HIDDEN=1) for scene in ("leaves by os exit", "crashes")
    )
    assert not any(unneeded.finish()) and not unneeded.said(), unneeded.output()
    assert all(needed.finish()) and needed.blamed() == {1}, needed.output()
    (said,) = needed.said()
    assert said.startswith(f"{needed.name} has died without an exception")


def test_a_lost_link_ends_the_ranks_on_both_sides(two_hosts):
    jobs = [Job(two_hosts, door, 2, "loops", 2, RONDEL_HEARTBEAT_SECONDS=3) for door in DOORS]
    for job in jobs:
        job.expect("looping", 4)
    with two_hosts.cluster.link_down("node2"):
        for job in jobs:
            assert all(job.finish()), job.output()
            assert sorted(job.said()) == [
                "rank 0 (node1) is cut off: node2 has not heard from its host for 3 s.",
                "rank 2 (node2) is cut off: node1 has not heard from its host for 3 s.",
            ], job.output()


def test_a_host_whose_processes_all_die_is_named(two_hosts):
    jobs = [Job(two_hosts, door, 2, "loops", first) for door, first in zip(DOORS, (0, 2), strict=True)]
    for job in jobs:
        job.expect("looping", 4)
        there = job.processes_on(job.hosts[job.culprit])
        assert len(there) == 3
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in there:
                process.send_signal(number)
    for job in jobs:
        assert all(job.finish()), job.output()
        assert job.said() == [f"{job.name} has died, as has all of the job on its host."], job.output()
        assert job.blamed() == {job.culprit}, job.output()
