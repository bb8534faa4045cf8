import contextlib
import functools
import inspect
import json
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from launch.conftest import Launcher, launcher  # noqa: F401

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


def _write(folder, *parts):
    path = folder / "train.py"
    path.write_text(PRELUDE + "".join(map(textwrap.dedent, parts)))
    return path


@pytest.fixture
def script(tmp_path):
    return functools.partial(_write, tmp_path)


@pytest.fixture(scope="session")
def told():
    """What the ranks of a finished job have told, by rank."""

    def read(result, status=0):
        assert result.returncode == status, result.stderr
        lines = [line for line in result.stdout.splitlines() if "[Gloo]" not in line]  # as torch 2.8 prints
        return [json.loads(line.partition(":")[2]) for line in sorted(lines)]

    return read


@pytest.fixture(scope="session")
def side_by_side(request, python, told, tmp_path_factory):
    """Runs all the selected tests that use it, three at a time. It is for those whose jobs mostly wait.

    They take turns but for `launcher.run`, so they may seed torch's global generator.
    """
    turn = threading.Lock()

    class Waiting(Launcher):
        def run(self, *words, **options):
            turn.release()
            try:
                return super().run(*words, **options)
            finally:
                turn.acquire()

    def call(item, folder):
        own = Waiting(folder)
        given = {"launcher": own, "python": python, "script": functools.partial(_write, folder), "told": told}
        given |= item.callspec.params if hasattr(item, "callspec") else {}
        try:
            with turn:
                item.function(*(given[name] for name in inspect.signature(item.function).parameters))
        finally:
            for process in (left := own.leftovers(wait=10)):
                with contextlib.suppress(psutil.Error):
                    process.kill()
        assert not left

    items = [item for item in request.session.items if "side_by_side" in item.fixturenames]
    with ThreadPoolExecutor(3) as pool:  # the longest wait is in the last file
        return {item: pool.submit(call, item, tmp_path_factory.mktemp("job")) for item in reversed(items)}


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if outcomes := pyfuncitem.funcargs.get("side_by_side"):
        outcomes[pyfuncitem].result()
        return True
