"""Values that are each rank's own, and so are never synced.

After a failure, survivors may be a commit apart, and all take rank 0's. So each keeps its values of two
commits, and no rank saves a commit before all have copied their own values for it.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

from rondel.agreement.notes import distinct
from rondel.elastic import in_place, world
from rondel.elastic.snapshot import ByRank, DoubleBuffer, Snapshot, by_reference
from rondel.errors import MismatchError
from rondel.text.messages import say


class PerRank:
    """Marks a keyword of a TorchState as each rank's own. `resize` says what a change of the ranks does:

    - "keep": a survivor keeps its value, a new worker the script's, and a lost rank's is dropped.
    - "rank 0": all take rank 0's.
    - A function gets the values of all the former ranks, in their order, and returns this rank's.
    """

    def __init__(
        self, value: Any, resize: Literal["keep", "rank 0"] | Callable[[list[Any]], Any] = "keep"
    ) -> None:
        if not callable(resize) and resize not in ("keep", "rank 0"):
            raise ValueError(f'resize={resize!r} is not known. Pass "keep", "rank 0" or a function.')
        self.value, self.resize = value, resize

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a PerRank cannot be copied or sent. Pass it straight to TorchState as a keyword, not inside "
            "another value, and afterwards assign plain values to that attribute."
        )


@dataclass
class _Saved:
    own: dict[str, Snapshot]
    place: tuple[int, int] | None = None  # the rank and the size; None before training
    everyones: dict[str, Snapshot] = field(default_factory=dict)  # of the values that a function resizes


class OwnValues:
    """The PerRank values of one state, whose attributes are in `namespace`."""

    def __init__(self, namespace: dict[str, Any], marked: dict[str, PerRank]) -> None:
        self._namespace = namespace
        self._resize = {name: each.resize for name, each in marked.items()}
        self._buffers = {
            name: DoubleBuffer(copy.deepcopy if in_place.has_state_dict(each.value) else by_reference)
            for name, each in marked.items()
        }
        namespace.update({name: each.value for name, each in marked.items()})
        self.serial = 0  # of the save that goes with the rest of the state
        self._saved: dict[int, _Saved] = {}
        self._prepared = False
        self.save()

    def _current(self, name: str) -> Any:
        value = self._namespace[name]
        return value.state_dict() if in_place.has_state_dict(value) else value

    def _install(self, name: str, value: Any) -> None:
        if in_place.has_state_dict(original := self._namespace[name]):
            in_place.load_state_dict(original, value)
        else:
            self._namespace.update(in_place.restore(self._originals, {name: value}, ()))

    def _copy(self, sparing: _Saved | None) -> dict[str, Snapshot]:
        self._originals = {name: self._namespace[name] for name in self._resize}
        for name, buffer in self._buffers.items():
            buffer.put(self._current(name), sparing.own[name] if sparing else None)
            if buffer.last.sharded:
                raise TypeError(f"state.{name} is sharded, which is saved as it should be. Drop its PerRank.")
        return {name: buffer.last for name, buffer in self._buffers.items()}

    def prepare(self) -> None:
        """Collective. Copy the values for the next `save`."""
        last = self._saved.get(self.serial)
        self._saved = {self.serial: last} if last else {}
        self._saved[self.serial + 1] = saved = _Saved(self._copy(last), (world.rank(), world.size()))
        if names := [name for name, resize in self._resize.items() if callable(resize)]:
            found = world.allgather_object([saved.own[name].value() for name in names], "per-rank values")
            for name, values in zip(names, zip(*found, strict=True), strict=True):
                saved.everyones[name] = Snapshot()
                saved.everyones[name].take(ByRank(list(values)), by_reference)
        if len(world.exchange(None, "per-rank values")) < world.size():
            raise MismatchError(
                f"a rank has joined, but a commit needs every rank's state.{min(self._resize)}. "
                "Commit before any rank calls hvd.join(), or after it has returned."
            )
        self._prepared = True

    def save(self) -> None:
        if self._prepared:
            self.serial, self._prepared = self.serial + 1, False
        else:
            self._saved.setdefault(self.serial, _Saved({})).own = self._copy(None)

    def restore(self) -> None:
        if saved := self._saved.get(self.serial):
            for name, snapshot in saved.own.items():
                in_place.drop_gradients(self._namespace[name])
                self._install(name, self._buffers[name].get(snapshot))

    def settle(self, serial: int) -> None:
        """Collective, once the rest of the state is synced. `serial` is rank 0's."""
        if serial != self.serial:
            self.serial = serial
            self.restore()
        saved = self._saved.get(serial, _Saved({}))  # a new worker has none
        reports = world.exchange((saved.place == (world.rank(), world.size()), bool(saved.place)), "places")
        if reports[0][1] and not all(same for same, _ in distinct(reports)):
            for name, resize in self._resize.items():
                if callable(resize):
                    values = saved.everyones[name].value().values if world.rank() == 0 else None
                    self._install(name, resize(world.broadcast_object(values)))
                elif resize == "rank 0":
                    self._install(
                        name, world.broadcast_object(saved.own[name].value() if saved.own else None)
                    )
                elif world.rank() == 0:
                    say(f"survivors keep their own state.{name}, and new workers have the script's.")
        self.prepare()
        self.save()

    def load(self, name: str, values: Sequence[Any]) -> None:
        """Take this rank's part of a checkpoint, which has `values` by rank."""
        rank, size, resize = world.rank(), world.size(), self._resize[name]
        if len(values) != size and callable(resize):
            self._install(name, resize(list(values)))
        elif len(values) != size and resize == "rank 0":
            self._install(name, values[0])
        elif rank < len(values):
            self._install(name, values[rank])
        if len(values) != size and resize == "keep" and rank == 0:
            rest = "The others' is dropped" if size < len(values) else "The others keep the script's"
            say(
                f"state.{name} was saved by {len(values)} ranks. "
                f"The first {min(size, len(values))} take their own. {rest}."
            )

    def snapshots(self) -> tuple[dict[str, Snapshot], dict[str, Snapshot]]:
        """For a checkpoint: what all ranks have in common, and what this one has to write itself."""
        saved = self._saved.get(self.serial) or _Saved({name: Snapshot() for name in self._resize})
        common = {name: saved.everyones.get(name) or Snapshot(["by_rank", None]) for name in self._resize}
        return common, {name: each for name, each in saved.own.items() if not callable(self._resize[name])}
