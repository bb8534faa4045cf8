"""Private names around ProcessGroupNCCL. Seen in torch 2.8 to 2.14, over tests/cuda_stubs."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_CUDA = torch.device("cuda")


def group(store: Any, members: tuple[int, ...], rank: int, name: str, options: Any) -> Any:
    """What `new_group(backend="nccl")` builds, but unknown to torch's registry of groups."""
    c10d: Any = dist
    options = options or c10d.ProcessGroupNCCL.Options()
    options.global_ranks_in_group, options.group_name = list(members), name  # for the flight recorder
    place, kind = (store, members.index(rank), len(members)), c10d.ProcessGroup.BackendType.NCCL
    made = c10d.ProcessGroup(*place)
    made._set_default_backend(kind)
    made._register_backend(_CUDA, kind, c10d.ProcessGroupNCCL(*place, options))
    return made


def backend(group: Any) -> Any:
    return group._get_backend(_CUDA)


def connect(group: Any, device: torch.device) -> None:
    backend(group).eager_connect_single_device(device)


def set_timeout(group: Any, timeout: timedelta) -> None:
    backend(group)._set_default_timeout(timeout)


def options(kind: Any, op: Any) -> Any:
    made = kind()
    made.reduceOp = op
    return made


# Later releases have public names for these two, and keep the old ones.
def all_gather_single(group: Any, output: Tensor, tensor: Tensor) -> dist.Work:
    return group._allgather_base(output, tensor)


def reduce_scatter_single(group: Any, output: Tensor, tensor: Tensor, options: Any) -> dist.Work:
    return group._reduce_scatter_base(output, tensor, options)
