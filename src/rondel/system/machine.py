"""This machine's cores and memory, as far as this process may use them."""

import ctypes
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_libc = ctypes.CDLL(None, use_errno=True)
_PIDFD_OPEN = 434  # the same on every architecture

Core = tuple[int, ...]  # the hardware threads of one physical core


class Share(NamedTuple):
    cpus: list[int]
    threads: int


def read(path: Path) -> str:
    """A file in /proc or /sys. Empty if it is missing, as in containers, or if its driver refuses."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _cpu_list(text: str) -> set[int]:
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}


def numa_nodes(allowed: Iterable[int] | None = None, root: Path = Path("/")) -> list[list[Core]]:
    """The physical cores of each NUMA node, cut down to the `allowed` CPUs (by default, this process's)."""
    left = set(os.sched_getaffinity(0) if allowed is None else allowed)
    system = root / "sys/devices/system"
    listed = sorted(system.glob("node/node[0-9]*"), key=lambda path: int(path.name[4:]))
    nodes = []
    for cpus in [*(_cpu_list(read(path / "cpulist")) for path in listed), set(left)]:
        cores = []
        for cpu in sorted(cpus):
            if cpu in left:
                siblings = _cpu_list(read(system / f"cpu/cpu{cpu}/topology/thread_siblings_list"))
                cores.append(tuple(sorted((siblings | {cpu}) & left)))
                left.difference_update(cores[-1])
        if cores:
            nodes.append(cores)
    return nodes


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's control group, then its ancestors. A container sees only the last of them."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for step in (group, *group.parents):
                yield root / "sys/fs/cgroup" / (controllers and controller) / step


def cpu_quota(root: Path = Path("/")) -> float:
    """How many cores' worth of time a container allows (`docker run --cpus`); infinite with no limit."""
    least = math.inf
    for group in _cgroups("cpu", root):
        old = f"{read(group / 'cpu.cfs_quota_us')} {read(group / 'cpu.cfs_period_us')}"
        if limit := re.fullmatch(r"(\d+) (\d+)", read(group / "cpu.max") or old):
            least = min(least, int(limit[1]) / int(limit[2]))
    return least


def oom_kills(root: Path = Path("/")) -> tuple[int, int]:
    """How many processes the kernel has killed for memory: in this control group, and on the machine."""

    def count(paths: Iterable[Path]) -> int:
        found = (re.search(r"^oom_kill (\d+)", read(path), re.MULTILINE) for path in paths)
        return next((int(match[1]) for match in found if match), 0)

    names = ("memory.events", "memory.oom_control")
    ours = count(group / name for group in _cgroups("memory", root) for name in names)
    return ours, count([root / "proc/vmstat"])


def share(nodes: Sequence[Sequence[Core]], ranks: int, quota: float = math.inf) -> list[Share]:
    """Divide cores among ranks. All get the same number of threads, since the slowest sets the pace."""
    cores = [core for node in nodes for core in node]
    each = len(cores) // ranks
    if not each:
        return [Share(sorted(cpu for core in cores for cpu in core), 1)] * ranks
    counts = [0] * len(nodes)
    if ranks >= len(nodes) and sum(len(node) // each for node in nodes) >= ranks:
        for _ in range(ranks):
            counts[max(range(len(nodes)), key=lambda at: len(nodes[at]) / (counts[at] + 1))] += 1
    else:  # keeping each rank inside one node would cost it cores
        nodes, counts = [cores], [ranks]
    parts = [
        node[at * len(node) // count : (at + 1) * len(node) // count]
        for node, count in zip(nodes, counts, strict=True)
        for at in range(count)
    ]
    threads = max(1, int(min(each, quota / ranks)))
    return [Share(sorted(cpu for core in part for cpu in core), threads) for part in parts]


def _descriptor(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


# These two go through libc, since conda's Python is built without them.


def memory_file(name: str) -> int:
    """`os.memfd_create`, closed on exec."""
    return _descriptor(_libc.memfd_create(name.encode(), 1))


def process_handle(pid: int) -> int:
    """`os.pidfd_open`."""
    return _descriptor(_libc.syscall(_PIDFD_OPEN, pid, 0))
