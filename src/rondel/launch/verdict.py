"""Decides which rank is to blame for a failed job. Pure: times are arguments."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rondel.launch.keeper import shell_status


@dataclass(frozen=True)
class Exit:
    code: int  # negative for a signal
    time: float
    note: str = ""
    stopped: bool = False  # the launcher had signalled it by then


@dataclass(frozen=True)
class Verdict:
    status: int
    text: str = ""
    witness: int | None = None  # the rank whose last words to show


def named(cause: Any, size: int) -> int | None:
    """The rank that its peers blame, from the store's "cause"."""
    rank = cause.get("rank") if isinstance(cause, dict) else None
    return rank if isinstance(rank, int) and 0 <= rank < size else None


def suspects(exits: Mapping[int, Exit], raised: Mapping[int, float], culprit: int | None) -> set[int]:
    """Running ranks that may be the real cause, and so get a moment to end by themselves. `raised` has the
    times at which recent tracebacks began."""
    if culprit is not None:
        return {culprit} - exits.keys()
    first = min(min(end.time, raised.get(rank, end.time)) for rank, end in exits.items() if end.code)
    return {rank for rank, time in raised.items() if time < first} - exits.keys()


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def judge(
    exits: Mapping[int, Exit], raised: Mapping[int, float], cause: Any, hosts: Sequence[str]
) -> Verdict:
    failed = {rank: end for rank, end in exits.items() if end.code and not end.stopped}
    if not failed:
        return Verdict(0)
    first = min(failed, key=lambda rank: min(failed[rank].time, raised.get(rank, failed[rank].time)))
    culprit = named(cause, len(hosts))
    rank = first if culprit is None else culprit
    who = f"rank {rank} on {hosts[rank]}"
    if rank in failed:
        end = failed[rank]
        return Verdict(shell_status(end.code), f"{who} {_ending(end.code)}. {end.note}".strip(), rank)
    left = rank in exits and not exits[rank].stopped
    what = "raised an exception" if rank in raised else "held up the job"
    what = "exited with status 0 while other ranks needed it" if left else f"{what} and was stopped"
    accusation = str(cause.get("text") or "")
    if accusation and not accusation.startswith("rank"):  # "has left. ..."
        accusation = f"rank {rank} {accusation}"
    return Verdict(1, f"{who} {what}.\n{accusation}".strip(), rank if rank in raised else first)
