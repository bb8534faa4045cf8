"""Which of this rank's threads make calls. A cycle of waits is a deadlock only if no other thread may."""

import threading

from rondel.compat import autograd
from rondel.runtime import autograd_thread
from rondel.runtime.call import Call


class Callers:
    def __init__(self, progress: threading.Thread) -> None:
        self._progress = progress
        self.seen: set[int] = set()  # by native id, since Python soon reuses its own
        self.blocked: dict[int, Call] = {}  # by the thread that is blocked in it

    def alone(self, daemons_count: bool) -> bool:
        """Whether no other thread can be expected to make the call that the other ranks wait for.

        A daemon thread that has never made a call is expected to only while `daemons_count`.
        """
        for thread in threading.enumerate():
            if thread in (threading.current_thread(), self._progress) or not thread.is_alive():
                continue
            if thread.ident in autograd_thread.seen and autograd.graph_task_id() < 0:  # no backward pass runs
                continue
            # A thread that waits in `backward` for this one may still run the pass's CPU part: like a daemon.
            in_backward = thread.ident == autograd_thread.caller() and thread.ident not in self.blocked
            if not in_backward and (not thread.daemon or thread.native_id in self.seen):
                return False
            if daemons_count and not thread.name.startswith("rondel-"):
                return False
        return True
