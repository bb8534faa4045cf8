"""Exception types, and the way every message names ranks and errors."""

from collections.abc import Iterable
from itertools import groupby


class HorovodInternalError(RuntimeError):
    """A collective could not finish. The base of every error that involves other ranks."""


class MismatchError(HorovodInternalError):
    """Ranks passed different things to one collective. All of them raise, and the job stays usable."""


class DeadlockError(HorovodInternalError):
    """Ranks wait for each other in different calls. All of them raise, and the job stays usable."""


class PeerError(HorovodInternalError):
    """Another rank died, left or stalled. Call `shutdown` and `init` before communicating again."""


class StartError(ValueError):
    """The job could not be formed. A ValueError, as Horovod's `init` raises."""


class NumericsError(RuntimeError):
    """`--check-numerics` has found a gradient that is not finite, or replicas that differ."""


class HostsUpdatedInterrupt(RuntimeError):
    """The hosts of an elastic job have changed."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 3" or "ranks 0-2, 4-7"."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank {spans}" if len(ordered) == 1 else f"ranks {spans}"


def brief(error: BaseException) -> str:
    """Return "ValueError: its text", cut to a length that suits another rank's message."""
    return f"{type(error).__name__}: {str(error)[:300]}".removesuffix(": ")
