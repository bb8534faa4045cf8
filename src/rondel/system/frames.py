"""Where this process's threads are."""

import gc
import sys
import threading
from types import FrameType

_lock = threading.RLock()


def of_threads() -> dict[int, FrameType]:
    """`sys._current_frames`, inside which a garbage collection can deadlock before Python 3.12."""
    with _lock:
        collecting = gc.isenabled()
        gc.disable()
        try:
            return sys._current_frames()
        finally:
            if collecting:
                gc.enable()
