"""The same reports under the real launchers."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from faults.jobs import SCENES, eventually, line_of

STALL = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "4", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "4"}
STOPPED = rf"is stopped by a signal or a debugger:(\n.*File.*)*line {line_of('stops')}, in _stop"
# In each, a rank is busy or stopped on a host where no other rank's exit would make the launcher end it.
# `rondel run` ends a stopped rank itself, so there the ranks must be its own children, and start cold.
CASES = {
    "srun, killed": (
        "srun -w node1,node2 -n3 $RUN backend 'is killed' 0",
        r"rondel: rank 0 \(node1\) (was killed by SIGKILL|has died)",
    ),
    "srun, stopped": ("srun -w node1,node2 -n2 $RUN horovod 'is stopped' 0", rf"rank 0 \(node1\) {STOPPED}"),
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


@pytest.mark.parametrize("name", CASES)
def test_the_job_ends_and_names_the_rank(cluster, warm, tmp_path, name):
    line, report = CASES[name]
    if not shutil.which("mpirun") and line.startswith("mpirun"):
        pytest.skip("Open MPI is not installed")
    python, torchrun = " ".join(warm), Path(sys.executable).with_name("torchrun")
    env = {
        "RUN": f"{python} {SCENES}",
        "TORCHRUN": f"{python} {torchrun}",
        "COLD": f"{sys.executable} {SCENES}",
    }
    env |= STALL if "stopped" in name else {}
    done = cluster.run("node1", "sh", "-c", line, cwd=tmp_path, env=env, timeout=100)
    assert done.returncode
    assert len(re.findall(report, done.stderr)) == 1, done.stderr
    assert cluster.leftovers() == []
    assert list(tmp_path.iterdir()) == []


def test_a_slurm_job_shows_its_status_and_survives_a_suspension(cluster, tmp_path):
    output = tmp_path / "output"
    output.touch()
    command = ["srun", "-w", "node2,node3", "-n2", "-u", sys.executable, SCENES, "horovod", "loops", "1"]
    with output.open("a") as log:
        env = {**STALL, "RONDEL_HEARTBEAT_SECONDS": "4"}
        running = cluster.start("node1", *command, cwd=tmp_path, env=env, stdout=log, stderr=log)
        eventually(lambda: output.read_text().count("looping") == 2, output.read_text)
        number = cluster.run("node1", "squeue", "-h", "-o", "%i", check=True).stdout.strip()
        ask = f"srun --jobid {number} --overlap -N1 -n1 rondel status --json"
        (job,) = json.loads(cluster.run("node1", *ask.split(), check=True).stdout)["jobs"]
        assert (job["launcher"], [rank["host"] for rank in job["ranks"]]) == ("srun", ["node2", "node3"])
        pause = f"scontrol suspend {number} && sleep 7 && scontrol resume {number}"  # it takes hold after 2 s
        cluster.run("node1", "sh", "-c", pause, check=True)
        print("enough", file=log, flush=True)
        assert running.wait(60) == 0, output.read_text()
    assert output.read_text().count("rondel: ") == 1, output.read_text()
