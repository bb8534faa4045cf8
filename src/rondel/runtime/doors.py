"""What an elastic reset means for each API, or door, through which the script has joined the job."""

from collections.abc import Callable
from typing import NamedTuple

from rondel.bootstrap import elastic_client
from rondel.runtime import job


class ResetHooks(NamedTuple):
    """The steps of a reset, in their order."""

    abandon_step: Callable[[bool], object] = lambda drop_gradients: None
    leave: Callable[[], object] = lambda: None
    join: Callable[[], object] = lambda: None
    run_callbacks: Callable[[Callable[[], object]], object] = lambda callbacks: callbacks()


resets: dict[str, Callable[[], ResetHooks]] = {}  # by door; called when training begins
postponed: dict[str, Callable[[], object]] = {}  # the `init` of a late worker that has yet to join


def open_doors() -> list[str]:
    """In an order that is the same on all ranks."""
    return sorted({*postponed, *(job.current.doors if job.current else ())}, reverse=True)


def join_postponed() -> bool:
    """For a late worker that needs the other ranks before it trains. Returns whether there was such."""
    if not postponed:
        return False
    elastic_client.ready = True
    postponed.popitem()[1]()
    return True
