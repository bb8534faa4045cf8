"""Decides when a stall is reported or ends the job, and puts it into words. Pure: times are arguments."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rondel.health import survey
from rondel.health.survey import RankStatus
from rondel.text import tables

_SHUTDOWN = "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"


class Finding(NamedTuple):
    seconds: float
    report: str
    fault: tuple[int, str] | None  # whom to blame for what, if the job must end


def due(waited: float, since_report: float, reported: float, warning: float, shutdown: float) -> bool:
    """A stall is reported after the warning time, whenever it has doubled, and at the shutdown time.

    `waited` is any one rank's wait, and `reported` the longest wait in the last report.
    """
    return waited >= min(shutdown, 2 * reported if waited > since_report else warning)


def examine(
    cards: Sequence[RankStatus], hosts: Sequence[str], warning: float, shutdown: float
) -> Finding | None:
    """None if the stall has ended meanwhile."""
    waits = survey.awaited(cards, warning / 2)
    longest = max((call["seconds"] for call, _ in waits.values()), default=0)
    if not waits or longest < warning:
        return None
    holders = sorted({rank for _, ranks in waits.values() for rank in ranks})
    holders = [rank for rank in holders if cards[rank]["state"] != "waiting"] or holders
    named = {call["key"]: ranks for call, ranks in waits.values()}
    words = {key: f"for {tables.who(ranks, hosts) if ranks else 'data'}" for key, ranks in named.items()}
    rows = {rank: (call["call"], call["line"], words[call["key"]]) for rank, (call, _) in waits.items()}
    lines = [f"ranks have waited for {longest:.0f} s.", tables.table(rows, hosts)]
    lines += survey.whereabouts({rank: cards[rank] for rank in holders}, hosts, brief=True)
    if not holders:
        lines.append("Every rank has made the call, so the network or a device is slow, or has failed.")
    fault = None
    if longest >= shutdown:
        lines.append(f"That is the limit, so the job ends. To wait longer, raise {_SHUTDOWN}.")
        rank = min(holders or waits, key=lambda rank: cards[rank]["state"] == "running")
        what = f"is {survey.state(cards[rank])}, and has held up the job" if holders else "has had no data"
        fault = rank, f"{what} for {shutdown:g} s, the limit that {_SHUTDOWN} sets."
    elif math.isinf(shutdown):
        lines.append(f"The job goes on waiting. To end it after a time, set {_SHUTDOWN}.")
    else:
        lines.append(f"The job goes on waiting, and ends if this lasts {shutdown:g} s.")
    return Finding(longest, "\n".join(lines), fault)
