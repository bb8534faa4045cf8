import functools
import json
import os
import subprocess
import sys
import textwrap

import pytest

from launch.conftest import launcher  # noqa: F401
from ranks import Pools, Ranks

# Scripts report with `tell`. `once(name)` is true for the first caller of all, over all starts.
PRELUDE = """
import json, os, signal, sys, time
from pathlib import Path
import torch
import horovod.torch as hvd
def tell(value):
    print(json.dumps(value))
def once(name):
    try:
        return not Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
"""


@pytest.fixture(scope="module")
def warm_ranks(python):
    """Like `ranks`, but forked from `python`: each of those would take seconds to import FSDP."""

    def launch(size, command, env, **options):
        run = [sys.executable, "-m", "rondel", "run", "-np", str(size), *python, *command[1:]]
        return subprocess.Popen(run, env={**os.environ, **env}, stdin=subprocess.DEVNULL, **options)

    class WarmPools(Pools):
        def _start(self, size, transport):
            return Ranks(size, functools.partial(launch, size), {"RONDEL_TRANSPORT": transport})

    with WarmPools() as pools:
        yield pools.get


@pytest.fixture
def script(tmp_path):
    def write(*parts):
        path = tmp_path / "train.py"
        path.write_text(PRELUDE + "".join(map(textwrap.dedent, parts)))
        return path

    return write


@pytest.fixture
def told():
    """What the ranks of a finished job have told, by rank."""

    def read(result, status=0):
        assert result.returncode == status, result.stderr
        lines = [line for line in result.stdout.splitlines() if "[Gloo]" not in line]  # as torch 2.8 prints
        return [json.loads(line.partition(":")[2]) for line in sorted(lines)]

    return read
