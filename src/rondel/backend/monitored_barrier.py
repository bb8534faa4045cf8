"""A barrier at which rank 0 names the ranks that are late. The group stays usable afterwards.

As on Gloo, only rank 0 keeps the time, so that a punctual rank cannot give up first and be blamed. The errors
have Gloo's phrases in them, which scripts and torch's own tests look for.
"""

import math
from datetime import timedelta
from functools import cache, wraps
from typing import Any

import torch.distributed as dist

from rondel.errors import DeadlockError, HorovodInternalError
from rondel.runtime.call import Call
from rondel.runtime.group import Group


@cache
def allow(kind: type) -> None:
    """Let groups of this class past `dist.monitored_barrier`, which refuses every name but "gloo"."""
    torchs = dist.monitored_barrier

    @wraps(torchs)
    def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> Any:
        own: Any = group or dist.group.WORLD
        if isinstance(own, kind):
            return own.monitored_barrier(timeout, wait_all_ranks)  # type: ignore[attr-defined]
        return torchs(group, timeout, wait_all_ranks)

    dist.monitored_barrier = dist.distributed_c10d.monitored_barrier = monitored_barrier


def run(group: Group, name: str, timeout: timedelta | float | None) -> None:
    engine, (root, *others) = group.engine, group.members

    def meet(rank: int, step: str, note: Any = None) -> Call:
        pair = Group(engine, group.routes, tuple(sorted([root, rank])), f"{name} {step}", group.owner)
        return pair.call("monitored_barrier", None, note=note)

    if engine.rank != root:
        engine.run(meet(engine.rank, "arrival"))
        if failure := engine.run(meet(engine.rank, "release"))[root]:
            raise HorovodInternalError(
                f"Rank {engine.rank} successfully reached monitoredBarrier, but received errors while "
                f"waiting for send/recv from rank {root}: {failure}"
            )
        return

    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    limit = engine.timeouts[name] if seconds is None else seconds
    arrivals = {rank: meet(rank, "arrival") for rank in others}
    for call in arrivals.values():
        call.limit, call.timeout = limit, math.inf
        engine.submit(call)
    try:
        late = [rank for rank, call in arrivals.items() if engine.wait(call) is None]
    except DeadlockError:  # it names the ranks, and all that wait have it
        for call in arrivals.values():
            engine.cancel(call)
        raise
    failure = None
    if late:
        failure = (
            f"Rank{'s' * (len(late) > 1)} {', '.join(map(str, late))} failed to pass monitoredBarrier. "
            f"Rank {root} timed out in monitoredBarrier after {limit:g} s."
        )
    for call in [engine.submit(meet(rank, "release", failure)) for rank in others if rank not in late]:
        engine.wait(call)
    if failure:
        raise HorovodInternalError(failure)
