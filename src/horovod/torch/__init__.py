"""Horovod's PyTorch API, served by `rondel.torch`."""

from horovod.torch import compression, elastic, functions, mpi_ops, optimizer, sync_batch_norm  # noqa: F401
from rondel.torch import *  # type: ignore[no-redef]  # noqa: F403 (mypy counts its submodules too)
