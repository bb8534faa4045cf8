"""Sees to it that no process outlives its job, however the job ends."""

import contextlib
import ctypes
import os
import signal
import time
from collections import defaultdict
from pathlib import Path

PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
ORPHANED = signal.SIGALRM  # tells a keeper to kill its child
_SET_PDEATHSIG, _SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl


def die_with(parent: int, number: int = signal.SIGKILL) -> None:
    """Call in a new child: it gets the signal when the thread that started it ends."""
    _prctl(_SET_PDEATHSIG, ctypes.c_ulong(number))
    if os.getppid() != parent:
        os._exit(1)


def shell_status(code: int) -> int:
    return code if code >= 0 else 128 - code


def _descendants() -> dict[int, int]:
    """By id, the clock ticks of CPU time that each has used."""
    children = defaultdict(list)
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            fields = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()
            children[int(fields[1])].append((int(name), sum(map(int, fields[11:15]))))
    found = children.pop(os.getpid(), [])
    for pid, _ in found:
        found += children.pop(pid, [])
    return dict(found)


def cpu_seconds() -> float:
    """What all descendants of this process have used."""
    return sum(_descendants().values()) / os.sysconf("SC_CLK_TCK")


def _alone_within(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    try:
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.005)
    except ChildProcessError:
        return True
    return False


def _sweep() -> None:
    # The first pause lets the helpers of multiprocessing and torch remove their files from /dev/shm.
    steps = [(0.2, signal.SIGTERM), (0.5, signal.SIGKILL)] + [(0.1, signal.SIGKILL)] * 50
    for pause, number in steps:
        if _alone_within(pause):
            return
        for pid in _descendants():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)


def fork_under_keeper() -> None:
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
    _sweep()
    os._exit(shell_status(os.waitstatus_to_exitcode(ended[1])))
