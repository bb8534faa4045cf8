"""Gets the Python stack of a rank that cannot answer, because it holds the GIL or is stopped.

The rank registers faulthandler on two signals, each with a pipe. The monitor signals the training thread, and
reads the pipe through /proc. This relies on the text of faulthandler's dump, seen in Python 3.10 to 3.13.

A stopped process handles no signal, so it is continued for a moment. Nothing else gives its stack: SIGSTOP
cannot be caught, and reading its memory, as py-spy does, needs ptrace, which Yama denies to non-ancestors.
"""

import contextlib
import ctypes
import faulthandler
import functools
import io
import os
import re
import select
import signal
import threading
import time

from rondel.net import wire
from rondel.system import processes

_HOLD, _DUMP = signal.SIGRTMAX - 4, signal.SIGRTMAX - 3
_HEADING = b"Stack (most recent call first)"
_TGKILL = {"x86_64": 234, "aarch64": 131, "riscv64": 131, "ppc64le": 250, "s390x": 241}.get(os.uname()[4])
_DUMP_SECONDS = 2

_held_at: dict[int, bytes] = {}  # the last dump of each stopped process


@functools.cache
def _pipes(pid: int) -> tuple[int, int]:
    # Never unregistered, since a late signal would then end the process.
    dump, hold = os.pipe(), os.pipe()
    os.set_blocking(dump[1], False)
    faulthandler.register(_DUMP, dump[1], all_threads=False)
    faulthandler.register(_HOLD, hold[1], all_threads=False)
    return dump[0], hold[0]


def register() -> list[int]:
    """Call in a rank. Returns the arguments with which `read` gets the calling thread's stack."""
    return [os.getpid(), threading.get_native_id(), *_pipes(os.getpid())]


def read(pid: int, thread: int, dump_fd: int, hold_fd: int) -> list[tuple[str, int, str]]:
    """File, line and function of each frame, the innermost last. Empty if the stack cannot be had."""
    state, text = processes.state(pid), b""
    if state != "tracing-stop" and _TGKILL:  # a debugger would catch the signal
        with contextlib.suppress(OSError), _open(pid, dump_fd) as dump, _open(pid, hold_fd) as hold:
            dump.read()
            text = (
                _dump_stopped(pid, thread, dump, hold)
                if state == "stopped"
                else _dump_running(pid, thread, dump)
            )
    lines = text.decode("unicode_escape", "replace")
    frames = re.findall(r'^  File "(.*)", line (\d+) in (.*)$', lines, re.MULTILINE)
    return [(file, int(line), function) for file, line, function in reversed(frames)]


def _open(pid: int, pipe: int) -> io.FileIO:
    return io.FileIO(os.open(f"/proc/{pid}/fd/{pipe}", os.O_RDWR | os.O_NONBLOCK), "r+")


def _signal_thread(pid: int, thread: int, *numbers: int) -> None:
    for number in numbers:
        ctypes.CDLL(None).syscall(_TGKILL, pid, thread, number)


def _dump_running(pid: int, thread: int, dump: io.FileIO) -> bytes:
    text = b""
    for _ in range(2):  # a thread that was held, and has just been continued, ignores the first attempt
        if text.count(_HEADING) < 2:  # the second dump's heading marks the end of the first
            _signal_thread(pid, thread, _DUMP, _DUMP)
        while text.count(_HEADING) < 2 and wire.ready(dump.fileno(), select.POLLIN, _DUMP_SECONDS / 2):
            text += dump.read() or b""
    return text.partition(_HEADING)[2].partition(_HEADING)[0]


def _dump_stopped(pid: int, thread: int, dump: io.FileIO, hold: io.FileIO) -> bytes:
    """The thread must not get back to its own code. Of two pending signals, the higher one's handler runs
    first and dumps. The other's then blocks on a full pipe, until the process has been stopped again."""
    if hold.read() or not _held_at.get(pid):  # otherwise it has not run since the last dump
        while hold.write(bytes(4096)):
            pass
        try:
            _signal_thread(pid, thread, _HOLD, _DUMP)
            os.kill(pid, signal.SIGCONT)
            _await_state(thread, "sleeping")
        finally:
            os.kill(pid, signal.SIGSTOP)
            _await_state(thread, "stopped")
            hold.read()
        _held_at[pid] = dump.read() or _held_at.get(pid, b"")
    return _held_at[pid]


def _await_state(thread: int, state: str) -> None:
    """Polls: the kernel announces a change of state only to the parent."""
    deadline = time.monotonic() + _DUMP_SECONDS
    while processes.state(thread) not in (state, "dead") and time.monotonic() < deadline:
        time.sleep(0.001)
