"""Decides when a stall is reported or ends the job, and puts it into words. Pure: times are arguments."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rondel.health import rank_status
from rondel.health.rank_status import RankStatus
from rondel.text import tables

REPORT_SECONDS = 0.25  # the least time between two messages that a rank still waits
_SHUTDOWN = "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"


class StallReport(NamedTuple):
    seconds: float
    text: str
    fault: tuple[int, str] | None  # the rank to blame and why, if its peers' calls must fail


def due(waited: float, since_report: float, reported: float, warning: float, shutdown: float) -> bool:
    """A stall is reported after the warning time, whenever it has doubled, and at the shutdown time.

    `waited` is any one rank's wait, and `reported` the longest wait in the last report.
    """
    return waited >= min(shutdown, 2 * reported if waited > since_report else warning)


def examine(
    statuses: Sequence[RankStatus], hosts: Sequence[str], warning: float, shutdown: float
) -> StallReport | None:
    """None if the stall has ended meanwhile."""
    waits = rank_status.awaited(statuses, hosts, warning / 2)
    # If the last member has only just made a call, the others' wait was for that rank, and is over.
    new = {call["key"] for status in statuses for call in status["calls"] if call["seconds"] < warning / 2}
    waits = {rank: (call, late) for rank, (call, late) in waits.items() if late or call["key"] not in new}
    longest = max((call["seconds"] for call, _ in waits.values()), default=0)
    if not waits or longest < warning:
        return None
    named = rank_status.by_call(waits)
    holders = sorted({rank for ranks in named.values() for rank in ranks})
    holders = [rank for rank in holders if statuses[rank]["state"] != "waiting"] or holders
    words = {key: f"for {tables.who(ranks, hosts) if ranks else 'data'}" for key, ranks in named.items()}
    rows = {rank: (call["call"], call["line"], words[call["key"]]) for rank, (call, _) in waits.items()}
    lines = [f"ranks have waited for {longest:.0f} s.", tables.table(rows, hosts)]
    lines += rank_status.describe_stacks({rank: statuses[rank] for rank in holders}, hosts, brief=True)
    if not holders:
        lines.append("Every rank has made the call, so the network or a device is slow, or has failed.")
    fault = None
    if longest >= shutdown:
        rank = min(holders or waits, key=lambda rank: statuses[rank]["state"] == "running")
        state = rank_status.STATES[statuses[rank]["state"]]
        what = f"is {state}, and has held up the job" if holders else "has had no data"
        fault = rank, f"{what} for {shutdown:g} s, the limit that {_SHUTDOWN} sets."
    return StallReport(longest, "\n".join([*lines, _outlook(longest, shutdown)]), fault)


def idle_interval(warning: float) -> float:
    """How often a monitor measures whether its ranks are idle."""
    return min(5, max(0.5, warning / 8))


def examine_idle(
    statuses: Sequence[RankStatus], hosts: Sequence[str], seconds: float, shutdown: float
) -> StallReport | None:
    """For a job whose ranks have all been idle for `seconds`. None if one has made a call meanwhile."""
    if any(status["calls"] for status in statuses):
        return None
    lines = [f"no rank has computed, printed or made a call for {seconds:.0f} s."]
    lines += rank_status.describe_stacks(dict(enumerate(statuses)), hosts, brief=True)
    return StallReport(seconds, "\n".join([*lines, _outlook(seconds, shutdown)]), None)


def _outlook(seconds: float, shutdown: float) -> str:
    if seconds >= shutdown:
        return f"That is the limit, so the job ends. To wait longer, raise {_SHUTDOWN}."
    if math.isinf(shutdown):
        return f"The job goes on waiting. To end it after a time, set {_SHUTDOWN}."
    return f"The job goes on waiting, and ends if this lasts {shutdown:g} s."
