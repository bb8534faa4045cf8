"""Horovod's import paths, served by rondel. Importing this package does not import torch."""

from horovod.runner import run

__all__ = ["__version__", "run"]
__version__ = "0.28.1"  # the release whose interface this is
