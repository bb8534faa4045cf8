import json
import re
from pathlib import Path

from health.jobs import Job, eventually, line_of

FIXTURE = Path(__file__).with_name("status-1.json")


def status(site, *flags):
    process = site.start(site.names[-1], "-X", "importtime", "-m", "rondel", "status", *flags)
    out, err = process.communicate(timeout=60)
    assert "torch" not in err
    return process.returncode, out, err


def listed(site, job):
    jobs = json.loads(status(site, "--json")[1])["jobs"]
    return [each for each in jobs if each["command"].endswith(f"{job.door} trains {job.culprit}")]


def test_status_shows_steps_calls_shares_and_the_straggler_until_the_job_is_killed(site):
    jobs = [
        Job(site, door, len(site.names), "trains", rank) for door, rank in [("horovod", 1), ("backend", 2)]
    ]
    stored = json.loads(FIXTURE.read_text())["jobs"][0]
    for job in jobs:
        job.expect("paused")

        def settled(job=job):
            (found,) = listed(site, job)
            calls = [found["ranks"][rank]["call"] for rank in job.others]
            return all(call and call["missing"] == [job.culprit] for call in calls) and found

        found = eventually(settled, lambda job=job: listed(site, job))
        ranks = found["ranks"]
        assert [(row["step"], row["host"]) for row in ranks] == [(24, host) for host in job.hosts]
        assert [row["rank"] for row in ranks if row["straggler"]] == [job.culprit]
        for row in (ranks[rank] for rank in job.others):
            assert row["call"]["line"] == f"scenes.py:{line_of('trains')}"
            assert row["waiting_share"] > ranks[job.culprit]["waiting_share"]
        assert stored.keys() <= found.keys()
        assert stored["ranks"][0].keys() <= ranks[0].keys()
        assert stored["ranks"][0]["call"].keys() <= ranks[0]["call"].keys()

    code, text, _ = status(site, "--stacks")
    assert code == 0
    for job in jobs:
        assert re.search(rf"\n  {job.culprit} +\S+ +24 +\d+% +running  <- straggler\n", text), text
        assert re.search(
            rf"{re.escape(job.name)} is running.*(\n  File.*)*line {line_of('dawdles')}", text
        ), text

    for job in jobs:
        for process in job.processes():
            process.kill()
    for job in jobs:
        job.finish()
        assert not listed(site, job)
    if site.cluster:  # elsewhere, the user may have other jobs
        code, _, err = status(site)
        assert code == 1 and "no job of yours" in err


def test_a_job_answers_only_its_own_user(two_hosts):
    Job(two_hosts, "horovod", 2, "loops", 0).expect("looping", 4)
    script = """if True:
        import os, socket, time
        from rondel.health import rank_status
        from rondel.net import wire
        while not any(rank_status.ask(name, False)["jobs"] for name in rank_status.find()):
            time.sleep(0.05)
        (name,) = rank_status.find()
        print(len(rank_status.ask(name, True)["jobs"][0]["ranks"]))
        os.seteuid(65534)
        with socket.socket(socket.AF_UNIX) as sock:
            sock.connect("\\0" + name)
            try:
                (link := wire.Channel(sock)).send(b'{"stacks": true}')
                print(link.receive(30))
            except ConnectionError:
                print("refused")
    """
    assert two_hosts.start("node1", "-c", script).communicate(timeout=60) == ("4\nrefused\n", "")
