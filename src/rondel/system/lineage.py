"""Looks at this process and those that started it. psutil is slow to import, so it loads on first use."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def query(pid: int | None, method: str, default: Any) -> Any:
    import psutil

    with contextlib.suppress(psutil.Error):  # it has ended, or is another user's
        return getattr(psutil.Process(pid), method)()
    return default


def ancestors() -> Iterator[int]:
    """The ids of this process's parent, its parent, and so on, as far as this user may see them."""
    pid = None
    while pid := query(pid, "ppid", 0):
        yield pid


def command_line(pid: int) -> list[str]:
    return list(query(pid, "cmdline", []))


def mapped_files(part: str, pid: int | str = "self") -> list[str]:
    """The libraries and devices with `part` in their path that a process, by default this one, has mapped."""
    with contextlib.suppress(OSError):  # not psutil's memory_maps, which walks every page of a large process
        lines = Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines()
        return [line.split(maxsplit=5)[5] for line in lines if part in line]
    return []
