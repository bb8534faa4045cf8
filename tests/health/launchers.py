"""One scene under each real launcher at once, with a rank on each of three hosts."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from health.jobs import SCENES, eventually, line_of

LINES = {
    "rondel run": 'rondel run -H node1:1,node2:1,node3:1 $PYTHON "$@"',
    "srun": 'srun -u -w node1,node2,node3 -n3 $PYTHON "$@"',
    "mpirun": 'mpirun -np 3 -H node1,node2,node3 $EXPORT $PYTHON "$@"',
    "torchrun": "srun $KILL -u -w node1,node2,node3 -n3 sh -c 'exec $TORCHRUN --nnodes 3 "
    "--node-rank $SLURM_NODEID --master-addr 10.77.0.1 --master-port 29600 "
    '--no-python $PYTHON "$@"\' sh "$@"',
}
LAUNCHERS = [name for name in LINES if name != "mpirun" or shutil.which("mpirun")]


class Launched:
    def __init__(self, cluster, warm, folder, launcher, arguments, cold=False, **env):
        """Only `cold` ranks are the launcher's own children, with which it may end their monitor."""
        self.launcher, self._path = launcher, folder / launcher / "output"
        self._path.parent.mkdir()
        python, torchrun = " ".join(warm), Path(sys.executable).with_name("torchrun")
        env = {name: str(value) for name, value in env.items()}
        env |= {"EXPORT": " ".join(f"-x {name}" for name in env), "TORCHRUN": f"{python} --hasty {torchrun}"}
        env["PYTHON"] = sys.executable if cold else python
        with self._path.open("a") as log:
            command = "sh", "-c", LINES[launcher], "sh", SCENES, *arguments
            options = {"cwd": self._path.parent, "env": env, "stdout": log, "stderr": log}
            self._process = cluster.start("node1", *command, **options)

    def output(self):
        return self._path.read_text()

    def expect(self, text, times):
        eventually(lambda: self.output().count(text) >= times, self.output)

    def finish(self):
        """The launcher's exit status."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(60)
        raise AssertionError(f"{self.launcher} did not return:\n{self.output()}")

    def caught(self):
        return [json.loads(line)["caught"] for line in re.findall(r'\{"caught".*', self.output())]


def check_disagreements(job, door, culprit):
    """After the scenes "mismatch" and "deadlock"."""
    caught, who = job.caught(), rf"rank {culprit} \(node{culprit + 1}\)"
    mismatch = rf"{who} +float32 \[2\] +scenes.py:{line_of(f'{door} blocking')}"
    deadlock = rf"{who} +broadcast +scenes.py:{line_of(f'{door} other')}"
    for pattern in (mismatch, deadlock):
        assert sum(bool(re.search(pattern, text)) for text in caught) == 3, job.output()


def check_delivery(job):
    """After a scene in which rank 0 finishes first."""
    assert job.finish() == 0, job.output()
    assert re.findall(r"delivered (\d+)", job.output()) == ["1", str(1 << 20)], job.output()
    assert job.output().count("rondel: ") == 1, job.output()
