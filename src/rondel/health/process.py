"""A rank's process as another on its host sees it: whether it runs, where it is, and how it ended."""

import contextlib
import faulthandler
import fcntl
import functools
import io
import os
import re
import select
import signal
import struct
import threading
import time
from pathlib import Path

from rondel.system import machine

_GATE, _DUMP = signal.SIGRTMAX - 4, signal.SIGRTMAX - 3
_HEADING = b"Stack (most recent call first)"
_TGKILL = {"x86_64": 234, "aarch64": 131, "riscv64": 131, "ppc64le": 250, "s390x": 241}.get(
    os.uname().machine
)
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_DUMP_SECONDS = 2


@functools.cache
def _pipes(pid: int) -> tuple[int, int]:
    # For good, since these signals would otherwise end the process.
    dump, gate = os.pipe(), os.pipe()
    os.set_blocking(dump[1], False)
    faulthandler.register(_DUMP, dump[1], all_threads=False)
    faulthandler.register(_GATE, gate[1], all_threads=False)
    return dump[0], gate[0]


def introduce() -> list[int]:
    """The namespace in which this process's id holds, then the arguments of a Process for this thread."""
    pid = os.getpid()
    return [os.stat("/proc/self/ns/pid").st_ino, pid, threading.get_native_id(), *_pipes(pid)]


class Process:
    def __init__(self, pid: int, thread: int, dump: int, gate: int) -> None:
        self._pid, self._thread, self._dump, self._gate = pid, thread, dump, gate
        self._held_at = b""
        self._handle = -1
        with contextlib.suppress(OSError):  # before Linux 5.3
            self._handle = machine.process_handle(pid)

    def _stat(self, task: str = "") -> list[str]:
        """The fields of /proc/PID/stat from the third on."""
        with contextlib.suppress(OSError):
            return Path(f"/proc/{self._pid}/{task}stat").read_bytes().rpartition(b")")[2].decode().split()
        return []

    def stopped(self) -> bool:
        return self._stat()[:1] in (["T"], ["t"])

    def signal(self, number: int) -> None:
        with contextlib.suppress(OSError):  # it has ended
            if self._handle < 0:
                os.kill(self._pid, number)
            else:
                machine.signal_handle(self._handle, number)

    def status(self) -> int | None:
        """How it has just ended, negative for a signal.

        /proc tells until the parent has collected it, and from Linux 6.15 on the handle tells after that.
        """
        deadline = time.monotonic() + 0.5
        while (stat := self._stat()) and time.monotonic() < deadline:
            if len(stat) > 49 and (status := int(stat[49])) and stat[0] not in "Tt":  # 0 may mean "hidden"
                return -(status & 0x7F) or status >> 8
            time.sleep(0.002)
        with contextlib.suppress(OSError, ValueError):  # an older kernel, or no handle
            info = fcntl.ioctl(self._handle, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
            known, status = struct.unpack("Q52xi", info)
            if known & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(status)
        return None

    def stack(self) -> list[tuple[str, int, str]]:
        """Needs no help from Python there. Empty if it cannot be had."""
        state, text = self._stat()[:1], b""
        if state != ["t"] and _TGKILL:  # a debugger would catch the signal
            with contextlib.suppress(OSError), self._open(self._dump) as dump:
                dump.read()
                text = self._dump_stopped(dump) if state == ["T"] else self._dump_running(dump)
        lines = text.decode("unicode_escape", "replace")
        frames = re.findall(r'^  File "(.*)", line (\d+) in (.*)$', lines, re.MULTILINE)
        return [(file, int(line), function) for file, line, function in reversed(frames)]

    def _open(self, pipe: int) -> io.FileIO:
        return io.FileIO(os.open(f"/proc/{self._pid}/fd/{pipe}", os.O_RDWR | os.O_NONBLOCK), "r+")

    def _interrupt(self, *numbers: int) -> None:
        import ctypes

        for number in numbers:
            ctypes.CDLL(None).syscall(_TGKILL, self._pid, self._thread, number)

    def _dump_running(self, dump: io.FileIO) -> bytes:
        self._interrupt(_DUMP, _DUMP)  # the second shows where the first ends
        text = b""
        while text.count(_HEADING) < 2 and select.select([dump], [], [], _DUMP_SECONDS)[0]:
            text += dump.read() or b""
        return text.partition(_HEADING)[2].partition(_HEADING)[0]

    def _dump_stopped(self, dump: io.FileIO) -> bytes:
        """The process is continued for a moment, but its thread must not get back to its own code.

        Of two pending signals, the higher one's handler runs first. The other's then blocks on a full pipe.
        """
        with self._open(self._gate) as gate:
            if gate.read() or not self._held_at:  # or else it has not run since the last time
                while gate.write(bytes(4096)):
                    pass
                try:
                    self._interrupt(_GATE, _DUMP)
                    self.signal(signal.SIGCONT)
                    self._await_thread("S")
                finally:
                    self.signal(signal.SIGSTOP)
                    self._await_thread("T")
                    gate.read()
                self._held_at = dump.read() or self._held_at
        return self._held_at

    def _await_thread(self, state: str) -> None:
        deadline = time.monotonic() + _DUMP_SECONDS
        while self._stat(f"task/{self._thread}/")[:1] not in ([], [state]) and time.monotonic() < deadline:
            time.sleep(0.001)


def ending(status: int | None, kills_before: tuple[int, int], kills: tuple[int, int]) -> str:
    """Words to follow the rank's name. The counts are `machine.oom_kills`, some seconds ago and now."""
    if status is None:
        text = "has died without an exception, as when a signal kills it."
    elif status >= 0:
        text = f"exited with status {status}."
    else:
        text = f"was killed by {next((s.name for s in signal.Signals if s == -status), f'signal {-status}')}."
    in_group, on_host = (now > before for now, before in zip(kills, kills_before, strict=True))
    if in_group or (on_host and status in (None, -signal.SIGKILL)):
        text += " Out of memory: the kernel has just killed a process there. Use less, or ask for more."
    return text
