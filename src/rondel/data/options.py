"""What the loader asks of a feed, which is one way of making an epoch's batches."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

Collate = Callable[[Any], Any]
# What a state must hold beside its position. It is replaced, and never changed.
Marks = dict[str, Any]
# Each batch, with the position and the marks that hold once it has been handed out.
Batches = Generator[tuple[Any, int, Marks], None, None]


class Options(NamedTuple):
    """The loader's arguments that say how samples are read, and not which."""

    batched: bool = True
    collate_fn: Collate | None = None
    num_workers: int = 0
    prefetch: int = 2  # batches a worker
    persistent_workers: bool | None = None
    worker_init_fn: Callable[[int], None] | None = None
    timeout: float = 0
