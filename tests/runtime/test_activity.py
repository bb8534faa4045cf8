"""Each collective, by both doors, first and repeated, with a peer stopped before it and in the middle of it.

The stall report, `rondel status` and the group's timeout must all name the same call, line and peer.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from runtime.stopped_peer import CASES

TESTS = Path(__file__).parents[1]
# `rondel status` asks every job of the host, so keep other tests' jobs out of sight where that is allowed.
ISOLATED = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
TITLES = {"recv_anysource": "recv from any rank", "send": "send/recv", "recv": "send/recv"}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    isolated = ISOLATED * (subprocess.run(["env", *ISOLATED, "true"], capture_output=True).returncode == 0)
    command = [*isolated, sys.executable, "-m", "runtime.stopped_peer", folder]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(TESTS)}) as driver:
        try:
            driver.wait(240)
        finally:
            driver.terminate()

    def read(number):
        path = folder / f"{number}.json"
        assert path.exists(), "".join(log.read_text()[-1500:] for log in folder.glob("*.log"))
        return json.loads(path.read_text())

    return read


def title(name):
    """A pattern for the call as reports name it. An object travels in several calls."""
    if name.startswith("sparse") or name.endswith(("_object", "_state")):
        return "(allgather|broadcast)"
    kind = re.sub("grouped|async|single|coalesced|parameters|_", "", name)
    return TITLES.get(name, kind)


@pytest.mark.parametrize("number", range(len(CASES)), ids=["-".join(case) for case in CASES])
def test_a_stopped_peer_is_named_with_the_call_and_its_line(seen, number):
    (door, name, _, moment), found = CASES[number], seen(number)
    if moment == "middle" and name in ("barrier", "join"):  # with no data to move, agreeing is all of it
        assert found == {}
        return
    waiting, stopped = found["status"]
    assert (waiting["state"], stopped["state"]) == ("waiting", "stopped")
    call, line = waiting["call"]["name"], waiting["call"]["line"]
    assert re.match(rf"{title(name)}\b", call) and re.fullmatch(r"recipes\.py:\d+", line)
    assert re.search(rf"rank 0 +{call} +{line} +for rank 1\n.*rank 1 \(\S+\) is stopped", found["report"])
    if door == "backend":
        assert f"timed out after 0.1 s in {call} at {line}, waiting for rank 1." in found["error"]
    else:
        assert "error" not in found  # it has finished, now that the peer goes on


def test_the_list_is_whole_and_reaches_the_cached_fast_path(seen):
    assert len(CASES) >= 4 * 45
    cached = ("allreduce_", "allreduce", "all_gather_single", "all_to_all_single", "reduce_scatter_single")
    numbers = [n for n, case in enumerate(CASES) if case[1] in cached and case[2:] == ("repeated", "middle")]
    assert sum(seen(number)["fast path"] for number in numbers) >= len(numbers) - 1 > 0
