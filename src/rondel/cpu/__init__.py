"""Makes CPU training faster by timing kernels on the model at hand. See docs/cpu.md."""

from rondel.cpu.tuner import chosen, optimize

__all__ = ["chosen", "optimize"]
