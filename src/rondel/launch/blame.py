"""Decides which rank is to blame for a failed job. Pure: times are arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rondel.health.link_probe import CUT
from rondel.system.processes import describe_exit, shell_status


@dataclass(frozen=True)
class Exit:
    code: int  # negative for a signal
    time: float
    note: str = ""
    stopped: bool = False  # the launcher had signalled it by then


@dataclass(frozen=True)
class Blame:
    status: int
    text: str = ""
    witness: int | None = None  # the rank whose traceback to show
    final: bool = False  # a restart would be wrong, or of no use


def named(cause: Any, size: int) -> int | None:
    """The rank that its peers blame, from the store's "cause"."""
    rank = cause.get("rank") if isinstance(cause, dict) else None
    return rank if isinstance(rank, int) and 0 <= rank < size else None


def is_cut_link(cause: Any) -> bool:
    """Whether the "cause" is no fault of its rank, but a cut link between its host and another."""
    return isinstance(cause, dict) and str(cause.get("text")).startswith(CUT)


def suspects(exits: Mapping[int, Exit], raised: Mapping[int, float], culprit: int | None) -> set[int]:
    """Running ranks that may be the real cause, and so get a moment to end by themselves. `raised` has the
    times at which recent tracebacks began."""
    if culprit is not None:
        return {culprit} - exits.keys()
    first = min(min(end.time, raised.get(rank, end.time)) for rank, end in exits.items() if end.code)
    return {rank for rank, time in raised.items() if time < first} - exits.keys()


def of_exit(who: str, end: Exit, witness: int) -> Blame:
    unstartable = end.code in (126, 127) and bool(end.note)
    return Blame(
        shell_status(end.code), f"{who} {describe_exit(end.code, end.note)}", witness, final=unstartable
    )


def accusation(cause: Any) -> str:
    """The store's "cause" as a sentence."""
    text = str(cause.get("text") or "")
    return f"rank {cause['rank']} {text}" if text and not text.startswith("rank") else text


def judge(exits: Mapping[int, Exit], raised: Mapping[int, float], cause: Any, hosts: Sequence[str]) -> Blame:
    failed = {rank: end for rank, end in exits.items() if end.code and not end.stopped}
    if not failed:
        return Blame(0)
    first = min(failed, key=lambda rank: min(failed[rank].time, raised.get(rank, failed[rank].time)))
    culprit = named(cause, len(hosts))
    rank = first if culprit is None else culprit
    who = f"rank {rank} on {hosts[rank]}"
    if is_cut_link(cause):
        return Blame(1, f"{who} {cause['text']}")
    if rank in failed:
        return of_exit(who, failed[rank], rank)
    left = rank in exits and not exits[rank].stopped
    what = "raised an exception" if rank in raised else "held up the job"
    what = "exited with status 0 while other ranks needed it" if left else f"{what} and was stopped"
    return Blame(1, f"{who} {what}.\n{accusation(cause)}".strip(), rank if rank in raised else first)
