"""Has glibc keep the memory that a step frees, so that the next step need not fault it in again."""

import ctypes
import platform
import resource

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def available() -> bool:
    return platform.libc_ver()[0] == "glibc"


def keep_memory() -> None:
    """For the whole process, and for good: glibc has no way back to its self-adjusting thresholds."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, 32 << 20)  # the most that it takes
    mallopt(_TRIM_THRESHOLD, 1 << 30)


def page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
