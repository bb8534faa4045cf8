"""Subsets of the ranks that run collectives among themselves."""

import itertools
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any

from rondel.agreement.notes import Notes
from rondel.bootstrap import placement
from rondel.errors import HorovodInternalError, name_ranks
from rondel.runtime import doors, job
from rondel.runtime.call import keep_notes
from rondel.runtime.group import Group

__all__ = ["ProcessSet", "add_process_set", "global_process_set", "remove_process_set"]


def _is_communicator(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("mpi4py.MPI"), "Comm", ()))  # importing it starts MPI


def ranks_of(given: Any) -> list[int]:
    """The ranks in an iterable of integers or an mpi4py communicator."""
    if _is_communicator(given):
        from mpi4py import MPI

        return list(given.group.Translate_ranks(list(range(given.size)), MPI.COMM_WORLD.group))
    try:
        return [operator.index(rank) for rank in given]
    except TypeError:
        raise ValueError(f"expected a list of ranks or an mpi4py communicator, not {given!r}.") from None


class ProcessSet:
    """Usable once it is passed to `init` or `add_process_set`."""

    def __init__(self, ranks_or_comm: Any) -> None:
        self.ranks = sorted(ranks_of(ranks_or_comm))
        self.mpi_comm = ranks_or_comm if _is_communicator(ranks_or_comm) else None
        self.process_set_id: int | None = None
        self._group: Group | None = None  # while registered, on members

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        return None if self.process_set_id is None else (self._group or refuse(self)).index

    def included(self) -> bool:
        return placement.find().rank in self.ranks

    def __str__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, mpi_comm={self.mpi_comm})"
        )

    __repr__ = __str__

    def __deepcopy__(self, memo: Any) -> "ProcessSet":
        return self

    def __reduce__(self) -> Any:
        # So that a model that holds a set can be saved whole.
        return _known_as, (None if self is global_process_set else self.ranks,)


def _known_as(ranks: list[int] | None) -> ProcessSet:
    """Pickles refer to this function by name."""
    if ranks is None:
        return global_process_set
    return next((each for each in _registered.values() if each.ranks == ranks), None) or ProcessSet(ranks)


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0
_registered: dict[int, ProcessSet] = {}


def refuse(process_set: ProcessSet) -> Group:
    """Raise why this rank cannot use a set, as in `process_set._group or refuse(process_set)`."""
    if doors.join_postponed() and process_set._group:
        return process_set._group
    if not _registered:
        raise HorovodInternalError("Horovod has not been initialized; use hvd.init().")
    if process_set.process_set_id is None:
        raise TypeError(f"{process_set} is not registered. Pass it to hvd.init or hvd.add_process_set.")
    raise ValueError(f"rank {placement.find().rank} is not in {process_set}. Check included() first.")


def _register(process_set: ProcessSet) -> None:
    joined, ranks = job.current, process_set.ranks
    assert joined
    if not ranks or len(set(ranks)) < len(ranks) or ranks[0] < 0 or ranks[-1] >= joined.size:
        raise ValueError(f"a process set needs distinct ranks from 0 to {joined.size - 1}, not {ranks}.")
    if any(ranks == other.ranks for other in _registered.values()):
        raise ValueError(f"a process set of {name_ranks(ranks)} exists already. Use that one.")
    number = next(number for number in itertools.count() if number not in _registered)
    _registered[number], process_set.process_set_id = process_set, number
    process_set._group = joined.group(tuple(ranks)) if joined.rank in ranks else None
    joined.has_subgroups |= len(ranks) < joined.size


def _agree(kind: str, perform: Callable[[Notes], Any] = keep_notes, **options: Any) -> None:
    doors.join_postponed()
    world = global_process_set._group
    if not world:
        raise ValueError("Horovod has not been initialized; use hvd.init().")
    world.engine.run(world.call(kind, None, perform, options))


def register_global(size: int) -> None:
    global_process_set.ranks = list(range(size))
    _register(global_process_set)


def register_all(sets: list[ProcessSet]) -> None:
    """Collective."""
    if not all(isinstance(each, ProcessSet) for each in sets):
        raise ValueError('process_sets must be a list of ProcessSet, or "dynamic".')
    for each in sets:
        if each is not global_process_set:
            # Each rank may hold its own part of a split communicator.
            _agree("init", ranks=None if each.mpi_comm else each.ranks)
            _register(each)


def subsets() -> list[ProcessSet]:
    """The registered sets but the global one."""
    return [each for each in _registered.values() if each is not global_process_set]


def unregister_all() -> None:
    for process_set in _registered.values():
        process_set._group = process_set.process_set_id = None
    _registered.clear()
    global_process_set.process_set_id, global_process_set.ranks = 0, []


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Register a set and return it. All ranks must call this, members or not."""
    if _is_communicator(process_set) or getattr(process_set, "mpi_comm", None) is not None:
        raise NotImplementedError(
            "a set made of a communicator must be passed to hvd.init. Pass its ranks here."
        )
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    _agree("add_process_set", ranks=process_set.ranks)
    _register(process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Unregister a set. All ranks must call this. Returns False for the global set or an unregistered one."""
    if not process_set.process_set_id:
        return False
    group = process_set._group  # released in the order of calls, so at the same point on all its members
    _agree("remove_process_set", lambda _: group.release() if group else None, id=process_set.process_set_id)
    del _registered[process_set.process_set_id]
    process_set._group = process_set.process_set_id = None
    return True
