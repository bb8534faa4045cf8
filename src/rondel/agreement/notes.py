"""The notes of a call's members. They take the same room at any size if they are equal, or are folded.

On their way they have one of three forms: the one encoded note that all sent; an encoded note for each rank;
or (operation, numbers), the reduction of the numbers that all sent.
"""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any

from rondel.agreement import events
from rondel.agreement.matcher import Verdict

Notes = Mapping[int, Any]  # by rank; a rank that has joined has none
Packed = bytes | dict[int, bytes] | tuple[str, list[Any]]

_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "min": lambda a, b: b if b < a or b != b else a,  # NaN wins
    "max": lambda a, b: b if b > a or b != b else a,
}


class Uniform(Notes):
    """Every member has the same note."""

    def __init__(self, members: Sequence[int], note: Any) -> None:
        self.members, self.note = members, note

    @cached_property
    def _set(self) -> frozenset[int]:
        return frozenset(self.members)

    def __getitem__(self, rank: int) -> Any:
        if rank not in self._set:
            raise KeyError(rank)
        return self.note

    def __iter__(self) -> Iterator[int]:
        return iter(self.members)

    def __len__(self) -> int:
        return len(self.members)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Uniform) and other.members is self.members:
            return bool(other.note == self.note)
        return super().__eq__(other)


class Folded(Uniform):
    """`note` is the reduction of the members' numbers."""


def distinct(notes: Notes) -> Collection[Any]:
    """Each different note at least once. Use this in place of `values()`, whose cost grows with the group."""
    return [notes.note] if isinstance(notes, Uniform) else notes.values()


def mapped(function: Callable[[Any], Any], notes: Notes) -> Notes:
    if isinstance(notes, Uniform):
        return Uniform(notes.members, function(notes.note))
    return {rank: function(note) for rank, note in notes.items()}


def listed(notes: Notes) -> list[Any]:
    """As `list(notes.values())`, but with no loop in Python."""
    return [notes.note] * len(notes) if isinstance(notes, Uniform) else [*notes.values()]


def fold(operation: str, rows: Sequence[Sequence[Any]]) -> list[Any]:
    """Reduce the rows in order, as Python's numbers: floats in double precision, and integers exactly."""
    return [reduce(_OPERATIONS[operation], column) for column in zip(*rows, strict=True)]


def merge(verdict: Verdict) -> Packed:
    """The notes of all requests as one."""
    requests, parties = verdict.requests, verdict.parties
    first, *_ = notes = [request.note for request in requests.values()]
    if verdict.key == events.JOIN:  # it returns the last rank to have joined
        return {next(reversed(requests)): b""}
    if len(notes) == len(parties) and next(iter(requests.values())).spec[0] != events.P2P:
        if isinstance(first, bytes) and notes.count(first) == len(notes):
            return first
        if {*map(type, notes)} == {tuple}:  # in the order of the parties, so that runs repeat to the bit
            return first[0], fold(first[0], [requests[party].note[1] for party in parties])
    return by_rank(verdict)


def by_rank(verdict: Verdict) -> dict[int, bytes]:
    table: dict[int, bytes] = {}
    shared: dict[bytes, bytes] = {}  # marshal writes an object once, however often it occurs
    for party, request in verdict.requests.items():
        if isinstance(note := request.note, dict):
            table |= {rank: shared.setdefault(each, each) for rank, each in note.items()}
        else:
            note = shared.setdefault(note, note) if isinstance(note, bytes) else b""
            table |= dict.fromkeys(verdict.parties[party], note)
    return table


def unpack(packed: Packed, members: Sequence[int]) -> Notes:
    if isinstance(packed, bytes):
        return Uniform(members, events.decode_note(packed))
    if isinstance(packed, tuple):
        return Folded(members, packed[1])
    decoded = {note: events.decode_note(note) for note in set(packed.values())}
    return {rank: decoded[note] for rank, note in packed.items()}
