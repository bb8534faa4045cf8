"""Private names of torch.distributed. Each was seen in torch 2.8 to 2.14."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_ProcessGroup: Any = dist.ProcessGroup  # its stubs list overloads that only C++ has


class OwnBackend(_ProcessGroup):
    """A process group in Python that is its own backend.

    None is registered with the C++ base, which would hand it any method that the subclass lacks.
    """

    supports_coalescing = False
    # torch passes `device_id` on only to a backend that claims this. `bound_device_id` stays unset, or
    # DeviceMesh would go on to split the group.
    supports_splitting = True

    def eager_connect_single_device(self, device: torch.device) -> None:
        self.supports_splitting = False
        self.bind(device)

    def _start_coalescing(self, _: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, _: torch.device) -> dist.Work:
        return self.end_coalescing()

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), *([torch.device("cuda")] if torch.backends.cuda.is_built() else [])]

    def get_backend(self, device: torch.device) -> "OwnBackend":
        return self

    _get_backend = get_backend

    # The names of these two in torch 2.8.
    def _allgather_base(self, *arguments: Any) -> dist.Work:
        return self.all_gather_single(*arguments)

    def _reduce_scatter_base(self, *arguments: Any) -> dist.Work:
        return self.reduce_scatter_single(*arguments)


class SourceRank:
    """For the Work of a recv. `dist.recv` asks it for the sender under this name."""

    def _source_rank(self: Any) -> int:
        return self.source_rank()


def premul_factor(op: Any) -> float:
    """The factor of a ReduceOp.PREMUL_SUM."""
    return float(op.__getstate__()[1])


def gloo_group(
    store: Any, rank: int, size: int, device: Any, threads: int, connect: timedelta, call: timedelta
) -> Any:
    """The public constructor would choose the interface by the host's name."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout, options._threads = [device], connect, threads
    group = gloo(store, rank, size, options)
    group._set_default_timeout(call)
    return group


def gpus_in_use() -> list[int]:
    """Those on which this process has a CUDA context. Asking any other would create one."""
    internals: Any = torch._C
    return [*filter(internals._cuda_hasPrimaryContext, range(torch.cuda.device_count()))]
