"""The probes that libraries import from Horovod. They need no `init`."""

from collections.abc import Sequence
from typing import Any

from rondel.torch import basics

__all__ = [
    "ccl_built",
    "ddl_built",
    "extension_available",
    "gloo_built",
    "gpu_available",
    "mpi_built",
    "nccl_built",
    "split_list",
]


def mpi_built(verbose: bool = False) -> bool:
    return basics.mpi_built()


def gloo_built(verbose: bool = False) -> bool:
    return basics.gloo_built()


def nccl_built(verbose: bool = False) -> int:
    return basics.nccl_built()


def ddl_built(verbose: bool = False) -> bool:
    return basics.ddl_built()


def ccl_built(verbose: bool = False) -> bool:
    return basics.ccl_built()


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    return ext_base_name == "torch"


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    return extension_available(ext_base_name) and (basics.cuda_built() or basics.rocm_built())


def split_list(l: Sequence[Any], n: int) -> list[Sequence[Any]]:  # noqa: E741 (Horovod's name)
    """`n` consecutive parts, the earlier ones longer by at most one."""
    cuts = [part * (len(l) // n) + min(part, len(l) % n) for part in range(n + 1)]
    return [l[cuts[part] : cuts[part + 1]] for part in range(n)]
