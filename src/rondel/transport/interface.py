"""What the runtime asks of a transport."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

# Called about ten times a second during a wait, with the awaited rank if that is known. Raises to end it.
Tick = Callable[[int | None], None]


class Reduction(NamedTuple):
    """result = postscale / divisor * op(prescale * input). Integers truncate toward zero."""

    op: str  # sum, min, max or product; for a Pair also and, or, xor
    prescale: float = 1.0
    postscale: float = 1.0
    divisor: int = 1


class Transport(Protocol):
    """Blocking collectives for one group, whose members are numbered from 0.

    The members have agreed on every call beforehand, and all ranks make their calls in one common order,
    one at a time. Tensors are dense: their elements fill one block of memory, and are taken in memory
    order. A target may be its own source. Results are the same bits on all members.
    """

    def allreduce(self, sources: Sequence[Tensor], targets: Sequence[Tensor], how: Reduction) -> None:
        """The tensors have one real dtype."""

    def reducescatter(self, sources: Sequence[Tensor], target: Tensor, how: Reduction) -> None:
        """Member i gets the reduction of everybody's `sources[i]`."""

    def broadcast(self, tensors: Sequence[Tensor], root: int) -> None: ...

    def allgather(self, source: Tensor, targets: Sequence[Tensor]) -> None:
        """`targets[i]` gets member i's source. Sizes may differ."""

    def alltoall(self, sources: Sequence[Tensor], targets: Sequence[Tensor], longest: int) -> None:
        """`sources[i]` goes to member i and `targets[i]` comes from it. No part on any member has over
        `longest` bytes."""


Finish = Callable[[], None]  # waits for something that was started


class Link(Protocol):
    """An existing engine among some ranks. Each call starts a collective on flat arrays, and returns at once.

    Calls are finished in the order in which they were started.
    """

    def reduce(self, array: Tensor, op: str) -> Finish:
        """In place, on integers or floats of 32 or 64 bits."""

    def broadcast(self, array: Tensor, root: int) -> Finish:
        """In place, on bytes."""

    def exchange(self, outbox: Tensor, sent: list[int], inbox: Tensor, due: list[int]) -> Finish:
        """The next `sent[i]` bytes go to member i, and the next `due[i]` come from it."""

    def close(self) -> object:
        """Gives up unfinished calls, which then touch their arrays no more. May be repeated."""
