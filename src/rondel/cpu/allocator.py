"""Makes glibc keep the memory that a step frees, so that the next step need not fault it in again."""

import ctypes
import os
import platform
import resource

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def available() -> bool:
    return platform.libc_ver()[0] == "glibc"


def users_setting() -> str | None:
    """The variable with which the user has tuned malloc's thresholds, if there is one."""
    for setting in ("trim_threshold", "mmap_threshold", "top_pad", "mmap_max"):
        if (name := f"MALLOC_{setting.upper()}_") in os.environ:
            return name
        if f"glibc.malloc.{setting}=" in os.environ.get("GLIBC_TUNABLES", ""):
            return "GLIBC_TUNABLES"
    return None


def keep_memory() -> None:
    """For the whole process, and for good: glibc has no way back to its self-adjusting thresholds."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, 32 << 20)  # glibc's maximum
    mallopt(_TRIM_THRESHOLD, 1 << 30)


def page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
