"""Data-parallel PyTorch training. Importing this package does not import torch."""

from rondel.errors import DeadlockError, HorovodInternalError, MismatchError, PeerError

__all__ = ["DeadlockError", "HorovodInternalError", "MismatchError", "PeerError", "__version__"]
__version__ = "0.1.0"
