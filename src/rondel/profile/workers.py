"""Counts for how long a rank's forked loader workers are at work.

Of two ranks with equally slow loaders, the one that is ahead finds its batches ready and waits for the other.
Only this shows that its loader is no faster.
"""

import mmap
import time
from collections.abc import Callable
from typing import Any

_SLOTS = 64
seconds: Any = None  # by worker, in memory that they share with the rank; None unless it is profiled


def start() -> None:
    global seconds
    seconds = seconds or memoryview(mmap.mmap(-1, 8 * _SLOTS)).cast("d")


def timed(number: int, read: Callable[..., Any], *args: Any) -> Any:
    """For worker `number`."""
    began = time.perf_counter()
    batch = read(*args)
    if seconds:
        seconds[number % _SLOTS] += time.perf_counter() - began
    return batch
