"""The table, the page and `rondel status`: for 1,024 made-up ranks, and for a real job with no edit."""

import json
import os
import random
import re
import subprocess
import sys
import time
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest

from rondel.cli import status
from rondel.health import rank_status
from rondel.profile import page, record
from rondel.profile.verdicts import TIMES, Profile
from rondel.system import network

HOSTILE = '<img src=x onerror="alert(1)">$\\bad{$'
SCRIPT = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
print(os.environ["RONDEL_MONITOR"], file=open("monitor", "w"), flush=True)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters())
load = lambda batch: time.sleep(0.1 * dist.get_rank()) or torch.ones(2)
for batch in torch.utils.data.DataLoader(range(2000), collate_fn=load):
    model(batch).sum().backward()
    optimizer.step()
    dist.broadcast(stop := torch.tensor(int(os.path.exists(sys.argv[1]))), 0)
    if stop:
        break
"""


def made_up(size, slow=None, host="node"):
    """Steps of 0.1 s with noise. From a third of the run on, rank `slow` waits 0.15 s for data."""
    noise, histories = random.Random(0), {rank: [[0] * 7] for rank in range(size)}
    for step in range(150):
        own = [
            (0.15 if rank == slow and step > 50 else 0.002, noise.gauss(0.09, 0.002)) for rank in range(size)
        ]
        longest = max(map(sum, own))
        for each, points in zip(own, histories.values(), strict=True):
            times = 1, *each, 0.008, longest - sum(each), 0.3 * (step % 60 == 59), 0
            points.append([total + more for total, more in zip(points[-1], times, strict=True)])
    facts = {
        "steps": 150,
        "workers": 0,
        "tiny": 0,
        "tiny calls": 1,
        "queued": 0,
        "threads": 1,
        "cores": 8,
        "cpus": "",
        "sent": 0,
    }
    summaries = {
        rank: facts | {name: total / 150 for name, total in zip(TIMES, points[-1][1:], strict=True)}
        for rank, points in histories.items()
    }
    return Profile(summaries, [f"{host}{rank // 8}" for rank in range(size)]), histories


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.words = set(), [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href", "xlink:href")]

    def handle_data(self, data):
        self.words.append(data)


def test_one_rank_in_1024_is_found_and_names_stay_text(tmp_path, monkeypatch):
    profile, histories = made_up(1024, 700, HOSTILE)
    assert [row[0] for row in profile.rows()] == ["rank", "median", f"700 ({HOSTILE}87)"]
    del histories[3][100:]  # it has joined early
    monkeypatch.setattr(sys, "argv", ["</title><script>", "\udcff"])
    page.write(str(path := tmp_path / "report.html"), "profile", profile, histories)
    found = Page(path)
    assert {"svg", "image", "table"} <= found.tags and not {"script", "img"} & found.tags
    assert all(link.startswith(("#", "data:")) for link in found.links) and path.stat().st_size < 500_000
    assert profile.verdict().text in found.words and f"rank 700 ({HOSTILE}87)"[:40] in found.words


def test_the_noise_of_a_large_healthy_job_blames_nobody():
    assert made_up(256)[0].verdict().cause == "none"


def test_a_slow_rank_without_a_free_core_is_told_so():
    profile, _ = made_up(2)
    profile.summaries[0]["waiting"] = 0.1
    profile.summaries[1].update(computing=0.19, queued=0.5)
    assert "Rank 1 has no free core 50% of the time" in Profile(profile.summaries, "ab").verdict().text
    profile.summaries[0]["queued"] = 0.45  # all are as crowded, so that is not why
    assert "Look there for larger batches" in Profile(profile.summaries, "ab").verdict().text


def test_waits_for_a_core_pass_neither_for_computing_nor_for_uneven_work():
    profile, _ = made_up(2)
    busy = "The cores of a are busy: a rank waits for one 40% of the time."
    for waiting, start in (0, busy), (0.04, busy), (0.2, "The ranks wait for each other"):
        for each in profile.summaries.values():
            each.update(waiting=waiting, queued=0.4)
        assert Profile(profile.summaries, "aa").verdict().text.startswith(start)


def test_on_gpus_a_slow_link_may_be_uneven_work():
    profile, _ = made_up(2)
    for each in profile.summaries.values():
        each.update(calls=0.1, gpu=True)
    assert "or waiting for ranks that are late in turn" in Profile(profile.summaries, "aa").verdict().text


@pytest.mark.parametrize(("seconds", "steps"), [(2, 16), (20, 2), (100, 1)])
def test_the_recent_steps_are_those_of_30_s_however_long_each_is(monkeypatch, seconds, steps):
    monkeypatch.setattr(record, "time", clock := SimpleNamespace(monotonic=lambda: 0))
    kept = record.Record(None, gpu=False)
    for step in range(1, 50):
        clock.monotonic = lambda now=step * seconds: now
        kept.add({"steps": step})
    assert (kept.summary(recent=True)["steps"], kept.summary()["steps"]) == (steps, 49)


def test_bytes_that_bypass_the_interface_are_counted_at_the_infiniband_port(tmp_path, monkeypatch):
    (port := tmp_path / "infiniband/mlx5_0/ports/1/counters").mkdir(parents=True)
    (port / "port_xmit_data").write_text("25\n")
    (port.parent / "rate").write_text("100 Gb/sec (4X EDR)\n")
    monkeypatch.setattr(network, "_SYSFS", tmp_path)
    assert (network.bytes_sent("lo")["mlx5_0:1"], network.nominal_rates("lo")["mlx5_0:1"]) == (100, 1e11)


@pytest.mark.parametrize("name", ["", "missing/report.html", f"{__file__}/report.html"], ids=range(3))
def test_a_page_that_cannot_be_written_is_refused_at_once(tmp_path, name):
    with pytest.raises(ValueError, match="cannot write the profile to"):
        page.check(str(tmp_path / name))


def test_an_unedited_script_gets_a_live_split_a_report_and_a_page(tmp_path, capsys, monkeypatch):
    monitor = tmp_path / "monitor"  # of this job; other tests' jobs may be stopped, and slow to answer
    monkeypatch.setattr(
        rank_status, "find", lambda: monitor.read_text().split()[1:] if monitor.exists() else []
    )

    def ask(*arguments):
        code = status.main(arguments)
        return code, *capsys.readouterr()

    (tmp_path / "train.py").write_text(SCRIPT)
    stop, flags = tmp_path / "stop", ["--adopt", "--profile-file", "report.html", "--check-numerics"]
    command = [sys.executable, "-m", "rondel", "run", "-np", "2", *flags, "train.py", stop]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            while launcher.poll() is None:
                jobs = json.loads(ask("--json", str(stop))[1])["jobs"]
                if jobs and jobs[0]["verdict"] and jobs[0]["ranks"][1]["step"] > 10:
                    break
                time.sleep(0.2)
            (job,) = jobs
            assert (job["verdict"]["cause"], job["verdict"]["ranks"]) == ("data", [1])
            assert job["ranks"][1]["split"]["data"] > 0.5 < job["ranks"][0]["split"]["waiting"]
            assert re.search(
                r"<- straggler\nThe last 30 s:\n(.*\n){3}rank 1 waits for data", ask(job["id"])[1]
            )
            code, _, error = ask("no such job")
            assert code == 1 and f"{job['id']} (train.py " in error
        finally:
            stop.touch()
            said = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 0 and "rank 1 waits for data" in said and "were finite" in said, said
    assert any(text.startswith("rank 1 waits for data") for text in Page(tmp_path / "report.html").words)
