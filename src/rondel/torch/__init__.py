"""Horovod's PyTorch API: `import rondel.torch as hvd` and `import horovod.torch as hvd` are the same."""

import typing

from rondel.torch import elastic as elastic
from rondel.torch import functions, mpi_ops
from rondel.torch.functions import *  # noqa: F403
from rondel.torch.local_steps import LocalStepsOptimizer as LocalStepsOptimizer
from rondel.torch.mpi_ops import *  # noqa: F403
from rondel.torch.optimizer import DistributedOptimizer as DistributedOptimizer
from rondel.torch.sync_batch_norm import SyncBatchNorm as SyncBatchNorm

if not typing.TYPE_CHECKING:  # mypy would see only the literal names, and hide the rest from horovod.torch
    __all__ = ["DistributedOptimizer", "LocalStepsOptimizer", "SyncBatchNorm", *functions.__all__]
    __all__ += [name for name in vars(mpi_ops) if not name.startswith("_")]
