"""The probes that libraries import from Horovod. They need no `init`."""

from collections.abc import Callable, Sequence
from typing import Any

from rondel.torch import basics

__all__ = ["ccl_built", "ddl_built", "gloo_built", "mpi_built", "nccl_built"]
__all__ += ["extension_available", "gpu_available", "split_list"]


def _ignoring_verbose(probe: Callable[[], int]) -> Callable[..., int]:
    return lambda verbose=False: probe()


mpi_built = _ignoring_verbose(basics.mpi_built)
gloo_built = _ignoring_verbose(basics.gloo_built)
nccl_built = _ignoring_verbose(basics.nccl_built)
ddl_built = _ignoring_verbose(basics.ddl_built)
ccl_built = _ignoring_verbose(basics.ccl_built)


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    return ext_base_name == "torch"


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    return extension_available(ext_base_name) and (basics.cuda_built() or basics.rocm_built())


def split_list(l: Sequence[Any], n: int) -> list[Sequence[Any]]:  # noqa: E741 (Horovod's name)
    """`n` consecutive parts, the earlier ones longer by at most one."""
    cuts = [part * (len(l) // n) + min(part, len(l) % n) for part in range(n + 1)]
    return [l[cuts[part] : cuts[part + 1]] for part in range(n)]
