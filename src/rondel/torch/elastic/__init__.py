"""`hvd.elastic`: `rondel.elastic`, with what a reset means for the Horovod API."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rondel.elastic import loop
from rondel.elastic.checkpoint import CheckpointError
from rondel.elastic.state import ObjectState, State
from rondel.torch import backward_hook, basics, gradients, process_sets
from rondel.torch.elastic.sampler import ElasticSampler
from rondel.torch.elastic.state import TorchState

__all__ = ["CheckpointError", "ElasticSampler", "ObjectState", "State", "TorchState", "run"]

_Train = TypeVar("_Train", bound=Callable[..., Any])


def run(func: _Train) -> _Train:
    """Decorates a function whose first argument is a State. No collective may come before it is called."""
    return run_fn(func, None)


def run_fn(func: _Train, reset: Callable[[], object] | None) -> _Train:
    """`run`, with `reset` in place of `shutdown` and `init`."""

    @functools.wraps(func)
    def wrapper(state: State, *args: Any, **kwargs: Any) -> Any:
        basics.size()  # raises before init
        rejoin = reset or functools.partial(_rejoin, process_sets.subsets())
        hooks = loop.ResetHooks(backward_hook.start_over, rejoin, gradients.bookmark_names())
        return loop.run(state, lambda: func(state, *args, **kwargs), hooks)

    return cast(_Train, wrapper)


def _rejoin(sets: list[process_sets.ProcessSet]) -> None:
    basics.shutdown()
    basics.init()
    # A set with a rank that is no longer there stays unregistered, and says so when it is used.
    process_sets.register_all([each for each in sets if each.ranks[-1] < basics.size()])
