"""Watches other processes of this machine: whether they run, whether they are idle, and how they ended.

psutil is imported at its first use, which keeps it out of the start-up of the launcher and its agents.
"""

import contextlib
import fcntl
import importlib.util
import os
import select
import signal
import struct
import subprocess
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from rondel.system import lineage, machine

_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_EXIT_SECONDS = 0.5  # from a process closing its files to its end
_BUSY_SHARE = 0.05  # of a core: Gloo's threads use a little while they wait


def in_thread(work: Callable[..., object], *arguments: Any) -> threading.Thread:
    name = "rondel-" + work.__name__.strip("_").replace("_", "-")
    thread = threading.Thread(target=work, args=arguments, name=name, daemon=True)
    thread.start()
    return thread


def package_homes() -> list[str]:
    """The directories that hold rondel and psutil, for a new Python that lacks this one's sys.path."""
    specs = filter(None, map(importlib.util.find_spec, ("rondel", "psutil")))
    return [str(Path(spec.origin or "").parents[1]) for spec in specs]


def state(pid: int) -> str:
    """Of a process or a thread, in psutil's words: "sleeping", "stopped", "tracing-stop", "dead"..."""
    return str(lineage.query(pid, "status", "dead"))


def send_signal(pid: int, number: int) -> None:
    """A negative `pid` is a process group. One that has ended is no error."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


class Process:
    """`pidfd` is -1 before Linux 5.3. `child` is its Popen, if this process started it."""

    def __init__(self, pid: int, pidfd: int, child: subprocess.Popen[bytes] | None = None) -> None:
        self.pid, self._pidfd, self._child = pid, pidfd, child

    def close(self) -> None:
        if self._pidfd >= 0:
            os.close(self._pidfd)

    def stopped(self) -> bool:
        return state(self.pid) in ("stopped", "tracing-stop")

    def exit_status(self) -> int | None:
        """Of a process that is ending: negative for a signal, None if the kernel does not tell.

        psutil knows it only of children. For others, /proc has it until the parent has reaped the process,
        and from Linux 6.15 on the pidfd has it afterwards.
        """
        with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
            if self._child:
                return self._child.wait(_EXIT_SECONDS)
            if (status := self._status_in_proc()) is None:
                ended = select.poll()
                ended.register(self._pidfd, select.POLLIN)
                ended.poll(_EXIT_SECONDS * 1000)
                status = self._status_in_proc()
            if status is not None:
                return status
            info = fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
            known, status = struct.unpack("Q52xi", info)
            if known & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(status)
        return None

    def _status_in_proc(self) -> int | None:
        with contextlib.suppress(OSError, IndexError):
            os.readlink(f"/proc/{self.pid}/ns/pid")  # needs the permission without which the status reads 0
            fields = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()
            if fields[0] == b"Z" or (int(fields[49]) and fields[0] not in b"Tt"):
                return os.waitstatus_to_exitcode(int(fields[49]))
        return None


def shell_status(status: int) -> int:
    return status if status >= 0 else 128 - status


def describe_exit(status: int | None, note: str = "") -> str:
    """The words that follow a rank's name."""
    if status is None:
        text = "has died without an exception, as when a signal kills it or it calls os._exit"
    elif status >= 0:
        text = f"exited with status {status}"
    else:
        text = "was killed by " + next((s.name for s in signal.Signals if s == -status), f"signal {-status}")
    return f"{text}. {note}".strip()


def oom_note(status: int | None, before: tuple[int, int], now: tuple[int, int]) -> str:
    """The counts are `machine.oom_kills`. A kill in the job's own control group may have hit a loader worker,
    so it counts for any exit status."""
    if now[0] > before[0]:
        where = "in this job's control group"
    elif now[1] > before[1] and status in (None, -signal.SIGKILL):
        where = "on that host"
    else:
        return ""
    return f"Out of memory: the kernel has just killed a process {where}. Use less, or ask for more."


class OomHistory:
    """Samples the kernel's counts of out-of-memory kills, to tell those of the last 20 s."""

    def __init__(self) -> None:
        self._counts = deque([machine.oom_kills()], 4)
        in_thread(self._sample)

    def _sample(self) -> None:
        while True:
            time.sleep(5)
            self._counts.append(machine.oom_kills())

    def note(self, status: int | None) -> str:
        return oom_note(status, self._counts[0], machine.oom_kills())


class IdleTimer:
    """For how long some processes and their descendants have all been idle."""

    def __init__(self, count_writes: bool) -> None:
        """With `count_writes`, a process that writes to a terminal, a pipe or a file is not idle."""
        self.seconds = 0.0
        self._count_writes, self._was_reset = count_writes, True
        self._usage: dict[int, tuple[float, int]] = {}

    def reset(self) -> None:
        self.seconds, self._was_reset = 0, True

    def skip(self) -> None:
        """Count the time since the last `sample` neither as idle nor as busy."""
        self._usage = {}

    def sample(self, pids: Collection[int], elapsed: float) -> None:
        """Scans /proc, unless there has been a `reset` since the last call."""
        before, self._usage = self._usage, {} if self._was_reset else self._measure(pids)
        self._was_reset = False
        if before and before.keys() == self._usage.keys():
            busy = any(
                abs(cpu - before[pid][0]) > _BUSY_SHARE * elapsed or written != before[pid][1]
                for pid, (cpu, written) in self._usage.items()
            )
            self.seconds = 0 if busy else self.seconds + elapsed

    def _measure(self, pids: Collection[int]) -> dict[int, tuple[float, int]]:
        """The CPU seconds and written bytes of each process tree."""
        import psutil

        children = defaultdict(list)  # psutil's `children` would scan /proc again for each tree
        for process in psutil.process_iter(["ppid"]):
            children[process.info["ppid"]].append(process.pid)
        usage = {}
        for root in pids:
            tree, cpu, written = [root], 0.0, 0
            for pid in tree:
                tree += children.pop(pid, [])
                with contextlib.suppress(psutil.Error, AttributeError):  # ended; or no I/O accounting
                    cpu += sum((process := psutil.Process(pid)).cpu_times()[:4])
                    written += process.io_counters().write_chars if self._count_writes else 0
            usage[root] = cpu, written
        return usage
