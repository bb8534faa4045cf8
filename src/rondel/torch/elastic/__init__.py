"""`hvd.elastic`: `rondel.elastic`, with what a reset means for the Horovod API."""

from collections.abc import Callable
from typing import Any, TypeVar

from rondel.elastic import *  # noqa: F403
from rondel.elastic import __all__ as __all__
from rondel.elastic import loop
from rondel.runtime import doors
from rondel.torch import backward_hook, basics, gradients, process_sets
from rondel.torch.elastic import sampler as sampler
from rondel.torch.elastic import state as state

_Train = TypeVar("_Train", bound=Callable[..., Any])


def run_fn(func: _Train, reset: Callable[[], object] | None) -> _Train:
    """`run`, with `reset` in place of `shutdown` and `init`."""
    return loop.decorate(func, reset)


def _reset_hooks() -> doors.ResetHooks:
    sets = process_sets.subsets()

    def join() -> None:
        basics.init()
        # A set with a rank that is no longer there stays unregistered, and says so when it is used.
        process_sets.register_all([each for each in sets if each.ranks[-1] < basics.size()])

    return doors.ResetHooks(backward_hook.start_over, basics.shutdown, join, gradients.bookmark_names())


doors.resets["horovod"] = _reset_hooks
