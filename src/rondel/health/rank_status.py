"""What each rank of a running job is doing, how to ask a monitor for that, and who holds up whom."""

import contextlib
import json
import os
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, TypedDict

from rondel.net import wire
from rondel.system.packages import is_installed
from rondel.text import tables

PROTOCOL = 2  # of a monitor's answer; the request is the same in every release
Stack = list[tuple[str, int, str]]  # file, line and function, the innermost last
_ANSWER_SECONDS = 20
_MAX_STACKS, _MAX_FRAMES = 3, 8
_STRAGGLER_GAP = 0.15  # of the time; three times the error of a share after ten seconds of samples
STATES = {
    "waiting": "inside a call",
    "running": "running outside rondel",
    "stopped": "stopped by a signal or a debugger",
    "silent": "not answering, as when a call holds the GIL",
    "left": "no longer in the job",
    "unreachable": "out of reach, as the host does not answer",
}


class PendingCall(TypedDict):
    """A call that a rank has made and that has not finished."""

    key: str  # equal on the ranks that have made the same call
    call: str
    line: str
    members: Sequence[Sequence[int]]  # see `as_ranges`
    seconds: float


class RankStatus(TypedDict):
    state: str
    step: int | None
    waiting_share: float | None
    calls: list[PendingCall]  # the oldest first
    stack: Stack
    profile: dict[str, Any] | None  # of the last 30 s, under --profile


Waits = dict[int, tuple[PendingCall, list[int]]]


def blank(state: str) -> RankStatus:
    return RankStatus(state=state, step=None, waiting_share=None, calls=[], stack=[], profile=None)


@lru_cache(maxsize=64)
def as_ranges(ranks: Sequence[int]) -> list[list[int]]:
    """Each run of equal steps as the arguments of `range`, so that a regular group of any size is short."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and (run := runs[-1])[1] == run[0] + run[2]:  # it has one rank, so any step suits it
            run[1:] = 2 * rank - run[0], rank - run[0]
        elif runs and run[1] == rank:
            run[1] += run[2]
        else:
            runs.append([rank, rank + 1, 1])
    return runs


def new_socket_name() -> str:
    return f"rondel-status-{os.geteuid()}-{os.urandom(8).hex()}"


def find() -> list[str]:
    """The sockets of this user's monitors on this host."""
    listed = Path("/proc/net/unix").read_text(errors="replace")
    return sorted(set(re.findall(rf" @(rondel-status-{os.geteuid()}-[0-9a-f]+)$", listed, re.MULTILINE)))


def ask(name: str, stacks: bool) -> dict[str, Any] | None:
    """A monitor's "version" and "jobs"; None if it has just ended, or is another user's."""
    with (
        contextlib.suppress(ConnectionError, PermissionError),
        contextlib.closing(wire.dial_unix(name)) as channel,
    ):
        channel.send(json.dumps({"stacks": stacks}).encode())
        if not (answer := channel.receive(_ANSWER_SECONDS)):
            raise TimeoutError(f"nothing came within {_ANSWER_SECONDS} s")
        return dict(json.loads(answer))
    return None


def awaited(statuses: Sequence[RankStatus], hosts: Sequence[str], least: float) -> Waits:
    """For each rank whose oldest call is `least` seconds old: that call, and the ranks that hold it up.

    A missing rank that itself waits for another is left out, unless all missing ranks do.
    """
    made = [{call["key"] for call in status["calls"]} for status in statuses]
    joined = {rank for rank, each in enumerate(statuses) if any(c["call"] == "join" for c in each["calls"])}
    # Even outside a group, a rank can hold up the log of a job on one host, and rank 0 the job's store.
    outsiders = range(len(statuses) if len(set(hosts)) == 1 else 1)
    mute = [rank for rank in outsiders if statuses[rank]["state"] in ("stopped", "silent", "unreachable")]
    found, holders = {}, dict[str, list[int]]()
    for rank, status in enumerate(statuses):
        if status["calls"] and (call := status["calls"][0])["seconds"] >= least:
            if (key := call["key"]) not in holders:
                members = [each for run in call["members"] for each in range(*run)]
                missing = [each for each in members if key not in made[each] and each not in joined]
                holders[key] = [r for r in missing if statuses[r]["state"] != "waiting"] or missing or mute
            found[rank] = call, holders[key]
    return found


def by_call(waits: Waits) -> dict[str, list[int]]:
    """The ranks that hold up each call. Going through them for each waiting rank would take size² steps."""
    return {call["key"]: ranks for call, ranks in waits.values()}


def stragglers(
    statuses: Sequence[RankStatus], hosts: Sequence[str], blamed: Sequence[int] | None = None
) -> list[int]:
    """Those that others have waited a second for. Else those that a profile blames, or wait least."""
    if now := {rank for holders in by_call(awaited(statuses, hosts, 1)).values() for rank in holders}:
        return sorted(now)
    if blamed is not None:
        return sorted(blamed)
    shares = {r: share for r, each in enumerate(statuses) if (share := each["waiting_share"]) is not None}
    usual = sorted(shares.values())[len(shares) // 2] if shares else 0
    return [rank for rank, share in shares.items() if share < usual - _STRAGGLER_GAP]


def _abridged(frames: list[str], files: list[str]) -> list[str]:
    """Both ends of a stack, and the user's innermost frame, which a framework's may surround."""
    own = [index for index, file in enumerate(files) if not is_installed(file)][-1:]
    middle, lines = range(_MAX_FRAMES // 2, len(frames) - _MAX_FRAMES // 2), []
    for hidden, run in groupby(range(len(frames)), lambda index: index in middle and index not in own):
        part = [frames[index] for index in run]
        lines += [f"  ... {len(part)} more frames"] if hidden and len(part) > 1 else part
    return lines


def describe_stacks(statuses: dict[int, RankStatus], hosts: Sequence[str], brief: bool) -> list[str]:
    """A paragraph for each set of ranks with one state and stack."""
    said: dict[int, tuple[str, tuple[Any, ...]]] = {
        rank: (STATES[each["state"]], tuple(map(tuple, each["stack"]))) for rank, each in statuses.items()
    }
    kept, more = tables.alike(said, _MAX_STACKS if brief else len(said))
    lines = []
    for (words, stack), ranks in kept:
        verb = "is" if len(ranks) == 1 else "are"
        lines.append(f"{tables.who(ranks, hosts, always=True)} {verb} {words}{':' if stack else '.'}")
        frames = [f'  File "{file}", line {line}, in {function}' for file, line, function in stack]
        lines += _abridged(frames, [file for file, _, _ in stack]) if brief else frames
    return lines + [f"{more} more stacks differ from these; `rondel status --stacks` shows all."] * bool(more)
