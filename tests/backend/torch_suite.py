"""`make torch-suite`: the installed torch's own distributed tests, on three CPU ranks, beside Gloo.

It fails if rondel fails a test that Gloo passes. Arguments such as 'test_send*' choose tests.
Each test's ranks are forked from a process that has imported torch already.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import unittest
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

WAYS = {
    "Gloo": {"BACKEND": "gloo", "RONDEL_ADOPT": "0"},
    "adopted": {"BACKEND": "gloo", "RONDEL_ADOPT": "1"},
    "named": {"BACKEND": "rondel", "RONDEL_ADOPT": "0"},
}
# These look in the profile for events named after the backend, as in "gloo:all_reduce". Ours say "rondel:".
EVENT_CHECKS = "PROFILING_SUPPORTED_BACKENDS", "SEND_RECV_PROFILING_SUPPORTED_BACKENDS"
# Adopted, this compares `get_backend()`, which says "gloo", with `group.name()`, which says "rondel".
NAME_CHECKS = ["test_ddp_logging_data_cpu"]


def run_tests(way, report, patterns):
    from torch.testing._internal import common_distributed

    for name, backends in common_distributed.DistTestCases.backend_feature.items():
        backends.update(["rondel"] * (name in ("plugin", "ddp", "subgroup")))

    from torch.testing._internal.distributed import distributed_test as suite

    for name in EVENT_CHECKS * (way != "Gloo"):
        getattr(suite, name).clear()

    class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

    outcomes = {}
    for name in unittest.defaultTestLoader.getTestCaseNames(Case):
        if any(fnmatch(name, pattern) for pattern in patterns):
            print(f"=== {name}", flush=True)
            result = unittest.TestSuite([Case(name)]).run(unittest.TestResult())
            print(*(text for _, text in result.errors + result.failures), flush=True)
            outcomes[name] = (
                "failed" if not result.wasSuccessful() else "skipped" if result.skipped else "passed"
            )
    Path(report).write_text(json.dumps(outcomes))


def outcomes_of(way, patterns):
    with tempfile.TemporaryDirectory() as folder:
        report, command = Path(folder, "report"), [sys.executable, __file__, "--way", way]
        env = os.environ | WAYS[way] | {"WORLD_SIZE": "3", "OMP_NUM_THREADS": "1", "TEMP_DIR": folder}
        env["CUDA_VISIBLE_DEVICES"] = ""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run([*command, report, *patterns], env=env, **pipes)
        assert done.returncode == 0, done.stdout
        logs = dict(part.split("\n", 1) for part in f"\n{done.stdout}".split("\n=== ")[1:])
        return json.loads(report.read_text()), logs


def main(patterns):
    on_gloo, _ = outcomes_of("Gloo", patterns)
    print(f"Gloo: {dict(Counter(on_gloo.values()))}", flush=True)
    passed = [name for name, outcome in on_gloo.items() if outcome == "passed"]
    assert passed
    names, failures = {"adopted": [name for name in passed if name not in NAME_CHECKS], "named": passed}, 0
    with ThreadPoolExecutor() as pool:  # the tests mostly sleep
        for way, (outcomes, logs) in zip(names, pool.map(outcomes_of, names, names.values()), strict=True):
            for name in names[way]:
                # Some tests run only if the backend's name is "gloo".
                if outcomes[name] == "failed" or (outcomes[name] == "skipped" and way == "adopted"):
                    failures += 1
                    print(f"=== {way}: {name} {outcomes[name]}\n{logs[name]}")
            print(f"rondel, {way}: {dict(Counter(outcomes.values()))}")
    return min(failures, 1)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--way"]:
        run_tests(sys.argv[2], sys.argv[3], sys.argv[4:])
    else:
        sys.exit(main(sys.argv[1:] or ["*"]))
