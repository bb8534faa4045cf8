"""On a GPU, hooks run on a thread of autograd's own, while the thread that called `backward` waits in C++.

torch does not say which thread that is. It is taken to be the one that started the job.
"""

import contextlib
import faulthandler
import os
import signal
import threading
from collections.abc import Iterator
from functools import cache

from rondel.compat import autograd

trainer = threading.main_thread().ident or 0
seen: set[int] = set()  # autograd's threads that have made a call
watcher: int | None = None  # the one that looks out for Ctrl-C
_watching = threading.Lock()


def is_current() -> bool:
    """Python knows a thread that it has not started only as a dummy."""
    if autograd.graph_task_id() < 0 or type(threading.current_thread()).__name__ != "_DummyThread":
        return False
    seen.add(threading.get_ident())
    return True


def caller() -> int:
    """The thread on whose behalf this one runs."""
    return trainer if is_current() else threading.get_ident()


@cache
def _pipe() -> tuple[int, int]:
    return os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Lets `check` raise KeyboardInterrupt on this thread, from which autograd hands it to `backward`.

    Python runs a signal's handler only on the main thread, once that is back from C++. faulthandler is the
    one handler that another thread may install, and all it does is write to a file.
    """
    global watcher
    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not (usual and trainer == threading.main_thread().ident and _watching.acquire(blocking=False)):
        yield
        return
    faulthandler.register(signal.SIGINT, _pipe()[1], all_threads=False)
    watcher = threading.get_ident()
    try:
        yield
    finally:
        faulthandler.unregister(signal.SIGINT)
        try:
            check()
        finally:
            watcher = None
            _watching.release()


def check() -> None:
    if watcher == threading.get_ident():
        with contextlib.suppress(BlockingIOError):
            os.read(_pipe()[0], 1 << 16)
            raise KeyboardInterrupt
