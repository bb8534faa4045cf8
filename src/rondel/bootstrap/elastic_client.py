"""A rank's client of `rondel run`: joins elastic rounds, hears of host changes, and reports a signal.

An elastic worker sets `asks/WORKER/N` in the store, and waits for `answers/WORKER/N`: a round with a rank and
a size, or null if its slot has been withdrawn. Keys that begin with `ROUND/` belong to that round.
"""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

from rondel import settings
from rondel.bootstrap.placement import Placement
from rondel.errors import PeerError, StartError
from rondel.net import wire
from rondel.net.store import Store

_POLL_SECONDS = 0.1
_Result = TypeVar("_Result")

trained = False  # whether this process holds the job's state, and so may be rank 0
ready = False  # whether it has come to train, or needs the other ranks for something else
_round = 0
_polled = 0.0


def is_worker() -> bool:
    return "RONDEL_WORKER" in os.environ and "RONDEL_STORE" in os.environ


def connect() -> Store:
    address, _, port = os.environ["RONDEL_STORE"].rpartition(":")
    return Store(wire.dial(address.strip("[]"), int(port), bytes.fromhex(settings.secret())))


_store = functools.cache(connect)


def next_turn(store: Store, key: str) -> int:
    """0, then 1, and so on. Counted in the store, since a rank may run one script after another."""
    turn: int = store.get([key]).get(key, 0)
    store.set(key, turn + 1)
    return turn


def is_late() -> bool:
    """Whether the others have begun without this worker, and it can still put off joining them."""
    if ready or not is_worker():
        return False
    turns = f"turns/{os.environ['RONDEL_WORKER']}"
    return _store().get(["members", turns]).keys() == {"members"}


def job_is_training() -> bool:
    """Whether the others are inside `elastic.run`, and so will meet a new worker there."""
    return bool(_store().get(["training"]))


def join() -> tuple[Placement, Store, bytes]:
    """Wait for the next round. The launcher ends this wait, if need be by ending the job."""
    global _round
    store, worker = connect(), os.environ["RONDEL_WORKER"]
    turn = next_turn(store, f"turns/{worker}")
    store.set(f"asks/{worker}/{turn}", trained)
    while not (found := store.get([f"answers/{worker}/{turn}"], 60)):
        pass
    (answer,) = found.values()
    if answer is None:
        sys.exit(0)
    _round, rank, size = answer
    store.prefix = f"{_round}/"
    return Placement("rondel", rank, size), store, bytes.fromhex(settings.secret())


def persist(start: Callable[[], _Result]) -> _Result:
    """Call `start`, and retry each time the launcher abandons the round because a worker was lost."""
    while True:
        try:
            return start()
        except (StartError, PeerError, OSError):
            if not is_worker() or not _store().get([f"{_round}/abandoned"], 5):
                raise


def notice() -> dict[str, Any] | None:
    """The launcher's notice that the hosts have changed since this round began."""
    global _polled
    if not is_worker() or time.monotonic() < _polled + _POLL_SECONDS:
        return None
    _polled = time.monotonic()
    return _store().get([f"{_round}/notice"]).get(f"{_round}/notice")


def report(key: str, value: Any = True) -> None:
    """Tell the launcher, if there is one:

    "training"     that the ranks are inside `elastic.run`
    "sharded"      that no rank can be lost without a part of the state
    "checkpoints"  that a checkpoint has been read, or a commit made for one
    "stopping"     the signal because of which the ranks are ending, which is no fault
    """
    with contextlib.suppress(KeyError, OSError), contextlib.closing(connect()) as store:
        store.set(key, value, replace=False)
