"""Horovod's PyTorch API: `import rondel.torch as hvd` and `import horovod.torch as hvd` are the same."""

from rondel.torch import elastic, mpi_ops  # noqa: F401
from rondel.torch.functions import (
    allgather_object,
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)
from rondel.torch.mpi_ops import *  # noqa: F403
from rondel.torch.optimizer import DistributedOptimizer
from rondel.torch.sync_batch_norm import SyncBatchNorm

__all__ = [
    "DistributedOptimizer",
    "SyncBatchNorm",
    "allgather_object",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
]
__all__ += mpi_ops.__all__
