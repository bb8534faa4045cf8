"""The parent of each agent and MPI rank, which kills every process that its child leaves behind."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable

from rondel.health import monitor
from rondel.system.processes import send_signal, shell_status

PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
ORPHANED = signal.SIGALRM  # tells a reaper to kill its child
_SET_PDEATHSIG, _SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl


def die_with(parent: int, number: int = signal.SIGKILL) -> None:
    """Call in a new child: it gets the signal when the thread that started it ends."""
    _prctl(_SET_PDEATHSIG, ctypes.c_ulong(number))
    if os.getppid() != parent:
        os._exit(1)


def _children_end_within(seconds: float) -> bool:
    """SIGCHLD must be blocked."""
    deadline = time.monotonic() + seconds
    try:
        while (left := deadline - time.monotonic()) > 0:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                signal.sigtimedwait([signal.SIGCHLD], left)
    except ChildProcessError:
        return True
    return False


def _descendants() -> list[int]:
    import psutil  # most jobs leave nothing, and need not wait for this

    return [process.pid for process in psutil.Process().children(recursive=True)]


def _sweep(find: Callable[[], list[int]], end_within: Callable[[float], bool]) -> None:
    # The first pause lets the helpers of multiprocessing and torch remove their files from /dev/shm.
    for pause, number in [(0.2, signal.SIGTERM), (0.5, signal.SIGKILL)] + [(0.1, signal.SIGKILL)] * 50:
        if end_within(pause):
            return
        for pid in find():
            send_signal(pid, number)


def fork_under_reaper() -> None:
    """Return in a child. The parent adopts its orphans, and ends them all when the child has ended."""
    _prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    child = os.fork()
    if not child:
        return
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: os.kill(child, number))
    signal.signal(ORPHANED, lambda *_: os.kill(child, signal.SIGKILL))
    while (ended := os.wait())[0] != child:
        pass
    for number in (*PASSED_ON, ORPHANED):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    _sweep(_descendants, _children_end_within)
    os._exit(shell_status(os.waitstatus_to_exitcode(ended[1])))


def main() -> None:
    """Stands in for a reaper that was killed. Stdin has its agent's RONDEL_MONITOR, which the ranks and their
    descendants have inherited."""
    import psutil

    mark = sys.stdin.read()

    def find() -> list[psutil.Process]:
        listed = psutil.process_iter(["environ"])
        return [each for each in listed if mark == (each.info["environ"] or {}).get(monitor.VARIABLE)]

    _sweep(lambda: [each.pid for each in find()], lambda pause: not psutil.wait_procs(find(), pause)[1])
