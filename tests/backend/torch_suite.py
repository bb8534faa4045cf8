"""`make torch-suite`: the installed torch's own distributed tests, on three CPU ranks, beside Gloo.

It fails if rondel fails a test that Gloo passes. Arguments choose tests by parts of their names.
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
from pathlib import Path

WAYS = {
    "Gloo": {"BACKEND": "gloo", "RONDEL_ADOPT": "0"},
    "adopted": {"BACKEND": "gloo", "RONDEL_ADOPT": "1"},
    "named": {"BACKEND": "rondel", "RONDEL_ADOPT": "0"},
}
# These look in the profile for events named after the backend, as in "gloo:all_reduce". Ours say "rondel:".
EVENT_CHECKS = "PROFILING_SUPPORTED_BACKENDS", "SEND_RECV_PROFILING_SUPPORTED_BACKENDS"


def run_tests(way, report, wanted):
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
        if not wanted or any(part in name for part in wanted):
            print(f"=== {name}", flush=True)
            result = unittest.TestSuite([Case(name)]).run(unittest.TestResult())
            print(*(text for _, text in result.errors + result.failures), flush=True)
            outcomes[name] = (
                "failed" if not result.wasSuccessful() else "skipped" if result.skipped else "passed"
            )
    Path(report).write_text(json.dumps(outcomes))


def outcomes_of(way, wanted):
    with tempfile.TemporaryDirectory() as folder:
        report, command = Path(folder, "report"), [sys.executable, __file__, "--way", way]
        env = os.environ | WAYS[way] | {"WORLD_SIZE": "3", "OMP_NUM_THREADS": "1", "TEMP_DIR": folder}
        env["CUDA_VISIBLE_DEVICES"] = ""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run([*command, report, *wanted], env=env, **pipes)
        assert done.returncode == 0, done.stdout
        logs = dict(part.split("\n", 1) for part in f"\n{done.stdout}".split("\n=== ")[1:])
        return json.loads(report.read_text()), logs


def main(wanted):
    with ThreadPoolExecutor() as pool:  # the tests mostly sleep
        results = dict(zip(WAYS, pool.map(outcomes_of, WAYS, [wanted] * len(WAYS)), strict=True))
    passed = [name for name, outcome in results.pop("Gloo")[0].items() if outcome == "passed"]
    failed, summary = not passed, [f"Gloo passes {len(passed)} tests. Of those:"]
    for way, (outcomes, logs) in results.items():
        summary.append(f"{way}: {dict(Counter(outcomes[name] for name in passed))}")
        for name in passed:
            if outcomes[name] != "passed":
                summary.append(f"  {outcomes[name]}: {name}")
            if outcomes[name] == "failed":
                failed = True
                print(f"=== {way}: {name}\n{logs[name]}")
    print(*summary, sep="\n")
    return int(failed)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--way"]:
        run_tests(sys.argv[2], sys.argv[3], sys.argv[4:])
    else:
        sys.exit(main(sys.argv[1:]))
