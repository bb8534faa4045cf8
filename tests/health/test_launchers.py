"""The same reports under the real launchers."""

import itertools
import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from health.jobs import SCENES, eventually, line_of
from health.launchers import LAUNCHERS, Launched, check_delivery, check_disagreements

STALL = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "4", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "4"}
STOPPED = rf"is stopped by a signal or a debugger:(?:\n.*(?:File|frames).*)*line {line_of('stops')}, in _stop"
# In each, a rank is busy or stopped on a host where no other rank's exit would make the launcher end it.
# `rondel run` ends a stopped rank itself, so there the ranks must be its own children, and start cold.
CASES = {
    "srun, killed": (
        "srun -w node1,node2 -n3 $RUN backend 'is killed' 0",
        r"rondel: rank 0 \(node1\) (was killed by SIGKILL|has died)",
    ),
    "srun, stopped": ("srun -w node1,node2 -n2 $RUN horovod 'is stopped' 0", rf"rank 0 \(node1\) {STOPPED}"),
    "srun, idle": (
        "srun -w node1,node2 -n2 $RUN horovod sleeps 0",
        rf"rondel: no rank has computed.*\nranks 0-1 are running outside(?s:.*)line {line_of('sleeps')}, ",
    ),
    "mpirun, raises": (
        "mpirun -np 2 -H node1,node2 $RUN horovod raises 0",
        r"rondel: rank 0 \(node1\) raised ValueError: bad batch",
    ),
    "torchrun, killed": (
        "srun -w node1,node2 -n2 sh -c '$TORCHRUN --nnodes 2 --node-rank $SLURM_NODEID "
        '--master-addr 10.77.0.1 --no-python $RUN backend "is killed" 1\'',
        r"rondel: rank 1 \(node2\) (was killed by SIGKILL|has died)",
    ),
    "rondel run, stopped": (
        "rondel run -H node1:1,node2:1 $COLD backend 'is stopped' 1",
        rf"rank 1 \(node2\) {STOPPED}(?s:.*)rondel: rank 1 on node2",
    ),
}


ENDS_WELL = "srun -w node1,node2 -n2 $RUN horovod 'all call os._exit(0)' 0"
ELASTIC = """
import os, time, torch, horovod.torch as hvd
hvd.init()
@hvd.elastic.run
def train(state):
    while len(hvd.allgather(torch.ones(1, 1000))) == 3:
        print("training", flush=True)
        time.sleep(0.05)
train(hvd.elastic.TorchState())
print("done on", os.uname().nodename)
"""


def run(cluster, warm, line, folder):
    python, torchrun = " ".join(warm), Path(sys.executable).with_name("torchrun")
    env = {
        "RUN": f"{python} {SCENES}",
        "TORCHRUN": f"{python} --hasty {torchrun}",
        "COLD": f"{sys.executable} {SCENES}",
    }
    env |= STALL if "stopped" in line or "sleeps" in line else {}
    done = cluster.run("node1", "sh", "-c", line, cwd=folder, env=env, timeout=200)
    return done, list(folder.iterdir())


def suspend(cluster, folder):
    """Returns what `rondel status` has shown, the exit status and the output. Slurm stops only cold ranks."""
    output = folder / "output"
    output.touch()
    command = ["srun", "-J", "loops", "-w", "node2,node3", "-n2", "-u", sys.executable, SCENES]
    with output.open("a") as log:
        options = {"env": {**STALL, "RONDEL_HEARTBEAT_SECONDS": "4"}, "stdout": log, "stderr": log}
        running = cluster.start("node1", *command, "horovod", "loops", "1", cwd=folder, **options)
        eventually(lambda: output.read_text().count("looping") == 2, output.read_text)
        number = cluster.run("node1", "squeue", "-h", "-n", "loops", "-o", "%i", check=True).stdout.strip()
        ask = f"srun --jobid {number} --overlap -N1 -n1 rondel status --json"
        shown = json.loads(cluster.run("node1", *ask.split(), check=True).stdout)["jobs"]
        pause = f"scontrol suspend {number} && sleep 7 && scontrol resume {number}"  # it takes hold after 2 s
        cluster.run("node1", "sh", "-c", pause, check=True)
        print("enough", file=log, flush=True)
        return shown, running.wait(60), output.read_text()


@pytest.fixture(scope="module")
def jobs(cluster, warm, tmp_path_factory):
    """They run side by side, since they mostly wait."""
    with ThreadPoolExecutor(3) as pool:
        done = {"suspended": pool.submit(suspend, cluster, tmp_path_factory.mktemp("job"))}
        for name in sorted(CASES, key=lambda name: "stopped" not in name):
            if shutil.which("mpirun") or not name.startswith("mpirun"):
                done[name] = pool.submit(run, cluster, warm, CASES[name][0], tmp_path_factory.mktemp("job"))
        done["ends well"] = pool.submit(run, cluster, warm, ENDS_WELL, tmp_path_factory.mktemp("job"))
    assert cluster.leftovers() == []
    return done


@pytest.mark.parametrize("name", CASES)
def test_the_job_ends_and_names_the_rank(jobs, name):
    if name not in jobs:
        pytest.skip("Open MPI is not installed")
    done, files = jobs[name].result()
    assert done.returncode and files == []
    assert len(re.findall(CASES[name][1], done.stderr)) == 1, done.stderr


def test_ranks_that_call_os_exit_at_different_times_end_well_under_srun(jobs):
    done, _ = jobs["ends well"].result()
    assert (done.returncode, done.stderr.count("rondel: ")) == (0, 1), done.stderr


def test_a_slurm_job_shows_its_status_and_survives_a_suspension(jobs):
    shown, status, output = jobs["suspended"].result()
    (job,) = (job for job in shown if "loops" in job["command"])
    assert (job["launcher"], [rank["host"] for rank in job["ranks"]]) == ("srun", ["node2", "node3"])
    assert (status, output.count("rondel: ")) == (0, 1), output


def test_three_hosts_get_over_a_mismatch_and_a_deadlock_and_go_on_after_rank_0(cluster, warm, tmp_path):
    """`make faults` has the other combinations."""
    endings = itertools.cycle(["rank 0 exits", "rank 0 destroys its group"])
    jobs = [
        Launched(cluster, warm, tmp_path, name, ["backend", f"mismatch+deadlock+{next(endings)}", 2])
        for name in LAUNCHERS
    ]
    for job in jobs:
        check_delivery(job)
        check_disagreements(job, "backend", 2)
    assert cluster.leftovers() == []


def test_an_elastic_job_goes_on_without_one_end_of_a_cut_link(cluster, warm, tmp_path):
    (script := tmp_path / "train.py").write_text(ELASTIC)
    run = "rondel", "run", "-H", "node1,node2,node3", "--min-np", 2, *warm, "--hasty", script
    job = cluster.start("node1", *run, env={"RONDEL_HEARTBEAT_SECONDS": "3"})
    assert any("training" in line for line in job.stdout), job.stderr.read()
    with cluster.link_cut("node2", "node3"):
        out, err = job.communicate(timeout=90)
    assert job.returncode == 0 and sorted(re.findall(r"done on (\w+)", out)) == ["node1", "node2"], err
    assert "rank 2 on node3 is cut off from node2: " in err and "The host is left out" in err, err
    assert cluster.leftovers() == []
