"""`make frameworks`: unedited scripts of Trainer, Accelerate and Lightning train on rondel as on Gloo."""

import pickle
import re
import subprocess
import time
from functools import cache
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
# By the name of a way to start: the number of hosts, and what comes before the script.
STARTS = {
    "rondel run": (1, "rondel run --adopt -np 2"),
    "rondel run on two hosts": (2, "rondel run --adopt -H node1:1,node2:1"),
    "srun": (1, "RONDEL_ADOPT=1 srun -N1 --ntasks-per-node=2 python"),
    "srun on two hosts": (2, "RONDEL_ADOPT=1 srun -w node2,node3 --ntasks-per-node=1 python"),
}
ACCELERATE_STARTS = {
    "torchrun": (1, "RONDEL_ADOPT=1 torchrun --standalone --nproc-per-node 2"),
    "mpirun": (
        2,
        "mpirun -x PATH -x OMP_NUM_THREADS -x RONDEL_ADOPT=1 -x MASTER_ADDR=node1 -H node1,node2 python",
    ),
}
LIGHTNING_STARTS = {
    "rondel run in an allocation": (2, "salloc -N2 -n2 rondel run --adopt"),
    "its own": (1, "RONDEL_ADOPT=1 python"),
    "its own on two hosts": (
        2,
        'for n in 0 1; do ssh node$((n + 1)) "cd $PWD; OMP_NUM_THREADS=1 RONDEL_ADOPT=1 NODE_RANK=$n '
        'MASTER_ADDR=10.77.0.1 MASTER_PORT=29500 $(command -v python) $SCRIPT" & last=$!; done; wait $last #',
    ),
}
# The statement in which a rank waits for a late one.
WAITS_IN = {"trainer": "trainer.train()", "accelerate": "accelerator.backward(", "lightning": "self.log("}
CASES = [(framework, start) for framework in WAITS_IN for start in STARTS]
CASES += [("accelerate", start) for start in ACCELERATE_STARTS]
CASES += [("lightning", start) for start in LIGHTNING_STARTS]
WITH_A_LATE_RANK = "rondel run", "srun on two hosts"


def start_job(cluster, folder, framework, hosts, start, **env):
    script = f"{HERE}/with_{framework}.py {hosts}"
    env |= OFFLINE | {"OMP_NUM_THREADS": "1", "HF_HOME": str(folder), "SCRIPT": script}
    line = f"{start} $SCRIPT"
    return cluster.start("node1", "sh", "-c", line, cwd=folder, env=env, stderr=subprocess.STDOUT)


def results(job, folder):
    """The job's output, the group that its ranks had, and their weights."""
    output = job.stdout.read()
    assert job.wait() == 0, output
    (group, weights), other = (torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in (0, 1))
    assert other[0] == group
    torch.testing.assert_close(other[1], weights, rtol=0, atol=0)
    return output, group, weights


@pytest.fixture(scope="module")
def on_gloo(cluster, tmp_path_factory):
    @cache
    def train(framework):
        folder = tmp_path_factory.mktemp("gloo")
        job = start_job(cluster, folder, framework, 1, "rondel run -np 2", ACCELERATE_USE_CPU="true")
        output, group, weights = results(job, folder)
        assert group == ("gloo", "gloo", 2) and output.count("rondel run --adopt") == 1
        return weights

    return train


def await_report(job, framework):
    """Read on until a report names the waiting rank's line, and the late rank with its own."""
    lines = (HERE / f"with_{framework}.py").read_text().splitlines()
    number = next(n for n, line in enumerate(lines, 1) if WAITS_IN[framework] in line)
    waiting = rf"rank 0 .* with_{framework}\.py:{number}\b"
    late = r"rank 1 .*is running.*:\n(.*  .*\n)*.*tokens\.py\", line \d+, in __getitem__"
    output = ""
    while not re.search(rf"{waiting}.*\n.*{late}", output):
        print(line := job.stdout.readline(), end="")
        assert line
        output += line


@pytest.mark.parametrize(("framework", "start"), CASES)
def test_weights_equal_those_on_gloo(cluster, on_gloo, tmp_path, framework, start):
    want, until = on_gloo(framework), tmp_path / "reported"
    late = {"UNTIL": str(until), "HOROVOD_STALL_CHECK_TIME_SECONDS": "2"} if start in WITH_A_LATE_RANK else {}
    job = start_job(
        cluster, tmp_path, framework, *(STARTS | ACCELERATE_STARTS | LIGHTNING_STARTS)[start], **late
    )
    if late:
        await_report(job, framework)
        until.touch()
    output, group, weights = results(job, tmp_path)
    assert group == ("gloo", "rondel", 2) and not re.search("rondel run --adopt|runs alone", output), output
    torch.testing.assert_close(weights, want, rtol=0, atol=0)


def test_a_job_of_submitit_is_saved_and_requeued_when_slurm_warns_it(cluster, tmp_path):
    def run(*command, **env):
        return cluster.run("node1", *command, cwd=tmp_path, env=env, check=True).stdout.strip()

    def logs():
        return "".join(path.read_text() for path in tmp_path.glob("logs/*_log.*"))

    def wait_for(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline and "Traceback" not in logs(), logs()
            time.sleep(0.2)

    # An hour between checkpoints, so only the signal can save the last commit.
    env = {"RONDEL_ADOPT": "1", "RONDEL_CHECKPOINT_DIR": "saved", "RONDEL_CHECKPOINT_SECONDS": "3600"}
    job = run("python", HERE / "with_submitit.py", **env)
    wait_for((tmp_path / "training").exists)
    run("scancel", "--signal=USR2", job)
    wait_for(lambda: run("squeue", "-h", "-o%T", "-j", job) == "PENDING")
    run("scontrol", "update", f"JobId={job}", "StartTime=now")  # or it waits for two minutes
    files = [tmp_path / f"logs/{job}_{rank}_result.pkl" for rank in (0, 1)]
    wait_for(lambda: all(map(Path.exists, files)))
    saved = int(re.search(r"SIGUSR2: saved commit (\d+)", logs())[1])
    assert [pickle.loads(file.read_bytes()) for file in files] == [("success", ("rondel", 2, saved))] * 2
