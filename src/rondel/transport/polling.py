"""Waits for engines that can only be asked, not waited on with a time limit."""

import os
import time
from collections.abc import Callable

from rondel.transport.interface import Tick

_SPIN_SECONDS = 0.0005


def until(done: Callable[[], bool], tick: Tick) -> None:
    """Each sleep is a small share of the time waited so far, so it adds little, yet frees the core."""
    started = ticked = time.monotonic()
    while not done():
        now = time.monotonic()
        if now - started < _SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min((now - started) / 100, 0.002))
        if now - ticked > 0.1:
            ticked = now
            tick(None)
