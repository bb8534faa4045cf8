import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
import uuid

import psutil
import pytest

# Every script can say `rank`, talk to the store, and wait until all ranks have got somewhere.
PRELUDE = """
import json, os, signal, subprocess, sys, time
from rondel.net import store as _store, wire as _wire
rank = int(os.environ.get("HOROVOD_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
if "RONDEL_STORE" in os.environ:
    _address, _port = os.environ["RONDEL_STORE"].split(":")
    store = _store.Store(_wire.dial(_address, int(_port), bytes.fromhex(os.environ["RONDEL_SECRET"])))
def meet(topic="all"):
    store.set(f"{topic}{rank}", True)
    store.get([f"{topic}{each}" for each in range(int(os.environ["HOROVOD_SIZE"]))], 60)
def breed():
    stubborn = "trap '' TERM INT HUP; sleep 600"
    subprocess.Popen(["sh", "-c", stubborn])
    subprocess.run(["setsid", "--fork", "sh", "-c", stubborn])
"""
ODD = ["", "a b", "it's", '"$HOME" `id` ; *', "line\nbreak", "--log", "-np", "ünï", os.fsdecode(b"\xff\xfe")]


def reports(result):
    """The JSON value that each rank printed, in rank order."""
    assert result.returncode == 0, result.stderr
    return [json.loads(line.partition(":")[2]) for line in sorted(result.stdout.splitlines())]


@pytest.fixture
def script(tmp_path):
    def write(body):
        path = tmp_path / "train.py"
        path.write_text(PRELUDE + textwrap.dedent(body))
        return path

    return write


class Launcher:
    """Runs `rondel run` on this machine, and finds the job's processes by a mark in their environment."""

    def __init__(self, directory):
        self.directory, self.mark = directory, uuid.uuid4().hex

    def start(self, *words, env=None, **options):
        outer = ("SLURM_", "LSB_", "OMP_", "MKL_", "HOROVOD_", "RONDEL_")
        clean = {name: value for name, value in os.environ.items() if not name.startswith(outer)}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [sys.executable, "-m", "rondel", "run", *map(str, words)],
            env={**clean, "LAUNCH_TEST": self.mark, **(env or {})},
            cwd=self.directory,
            **{**pipes, "text": True, "start_new_session": True, **options},
        )

    def run(self, *words, **options):
        process = self.start(*words, **options)
        out, err = process.communicate(timeout=60)
        return subprocess.CompletedProcess(words, process.returncode, out, err)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("LAUNCH_TEST") == self.mark:
                    found.append(process)
        return found

    def leftovers(self, wait=15):
        deadline = time.monotonic() + wait
        while (found := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.05)
        return found


@pytest.fixture
def launcher(tmp_path, request):
    made = Launcher(tmp_path)
    yield made
    # Ranks forked by the fixture `python` are not the launcher's children, so it cannot wait for them.
    left = made.leftovers(wait=10 if "python" in request.fixturenames else 0)
    for process in left:
        with contextlib.suppress(psutil.Error):
            process.kill()
    assert not left
