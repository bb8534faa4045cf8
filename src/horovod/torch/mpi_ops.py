from rondel.torch.mpi_ops import *  # noqa: F403
