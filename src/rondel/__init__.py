"""Data-parallel PyTorch training. Importing this package does not import torch."""

from importlib import import_module
from types import ModuleType

from rondel.errors import DeadlockError, HorovodInternalError, MismatchError, NumericsError, PeerError

__all__ = [
    "DeadlockError",
    "HorovodInternalError",
    "MismatchError",
    "NumericsError",
    "PeerError",
    "__version__",
]
__version__ = "0.2.0"


def __getattr__(name: str) -> ModuleType:
    """Loads the parts that need torch at their first use."""
    if name in ("backend", "cpu", "data", "elastic", "torch"):
        return import_module(f"rondel.{name}")
    raise AttributeError(f"module 'rondel' has no attribute {name!r}")
