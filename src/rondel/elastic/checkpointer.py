"""What the ranks do together to keep a state on disk. Every rank learns of any rank's problem, and raises."""

import contextlib
import os
import signal
import socket
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rondel.errors import HostsUpdatedInterrupt
from rondel.text.messages import say
from rondel.torch import basics
from rondel.torch.elastic import folder, randomness
from rondel.torch.elastic.checkpoint import Checkpoint, CheckpointError, from_header
from rondel.torch.elastic.snapshot import Snapshot
from rondel.torch.elastic.stop import Stop
from rondel.torch.functions import allgather_object, broadcast_object, broadcast_parameters

if TYPE_CHECKING:
    from rondel.torch.elastic.common import State


def _storable(state: "State") -> dict[str, Snapshot]:
    snapshots = state._snapshots()
    for name, snapshot in snapshots.items():
        for path, stranger in snapshot.strangers:
            keys = "".join(f"[{key!r}]" for key in path)
            raise CheckpointError(
                f"state.{name}{keys} is a {type(stranger).__name__}. A checkpoint "
                "cannot hold that, because loading one runs no code. Keep tensors, arrays, numbers, strings, "
                "lists and dicts in the state, or objects with state_dict() and load_state_dict()."
            )
    return snapshots


class Durable:
    """Rank 0 writes, and so does the first rank of each host that does not see rank 0's directory."""

    def __init__(self, state: "State", path: Path, stop: Stop) -> None:
        self._state, self._path, self._stop = state, path, stop
        self._job = os.urandom(8).hex()
        self._folder: folder.Folder | None = None

    def _together(self, name: str, work: Callable[[], Any]) -> dict[int, Any]:
        """Each rank's result."""
        result = problem = None
        try:
            result = work()
        except OSError as error:
            problem = f"checkpoints cannot be kept in {self._path} on {socket.gethostname()}: {error}."
        except CheckpointError as error:
            problem = str(error)
        cards = allgather_object((basics.rank(), result, problem), name)
        if problem := next((problem for _, _, problem in cards if problem), None):
            raise CheckpointError(problem)
        return {rank: result for rank, result, _ in cards}

    def open(self) -> None:
        """Rank 0 leaves a new mark in the directory, by which other hosts see whether they share it."""

        def claim(wanted: bool, mark: str) -> tuple[str, str]:
            if wanted:
                self._folder = folder.claim(self._path, self._job, mark, first=basics.rank() == 0)
            return self._job, mark

        self._together("state", lambda: bool(_storable(self._state)))
        self._job, mark = self._together("claim", lambda: claim(basics.rank() == 0, os.urandom(8).hex()))[0]
        self._together("claim", lambda: claim(basics.rank() > 0 and basics.local_rank() == 0, mark))

    def _fetch(self) -> tuple[Checkpoint, Path, int] | None:
        """Give all ranks the newest whole checkpoint of any host. With it, its path and who has read it."""
        found: list[tuple[Checkpoint, Path]] = []

        def look() -> tuple[int, bool]:
            if self._folder and (newest := self._folder.newest()):
                found.append(newest)
            return found[0][0].commit if found else 0, bool(self._folder and self._folder.damaged)

        seen = self._together("newest checkpoint", look)
        source = max(seen, key=lambda rank: seen[rank][0])
        if not seen[source][0]:
            if any(damaged for _, damaged in seen.values()):
                raise CheckpointError(
                    f"every checkpoint in {self._path} is damaged. To start from the beginning, remove them."
                )
            return None
        # The tensors travel apart from the header, since a pickle of them would take several copies.
        if basics.rank() == source:
            checkpoint, path = found[0]
            broadcast_object((checkpoint.header(), path), source, "checkpoint")
        else:
            found.clear()
            header, path = broadcast_object(None, source, "checkpoint")
            checkpoint = from_header(header)
        broadcast_parameters(checkpoint.data(), source)
        return checkpoint, path, source

    def resume(self) -> list[Any] | None:
        """Load the newest checkpoint, if there is one, and return its random state for each rank."""
        if not (fetched := self._fetch()):
            return None
        checkpoint, path, source = fetched

        def load() -> None:
            try:
                self._state._load({name: each.value(share=True) for name, each in checkpoint.values.items()})
            except (ValueError, LookupError, TypeError, RuntimeError) as error:
                raise CheckpointError(
                    f"{path} does not fit this state: {error}\nFor another model, use another directory."
                ) from error
            if self._folder:
                self._folder.set_aside_damaged()

        self._together("load", load)
        self._state._commits = checkpoint.commit
        if basics.rank() == source:
            before = len(checkpoint.random)
            note = "" if before == basics.size() else f" It was written at a world size of {before}."
            say(f"resuming from {path} on {socket.gethostname()}.{note}")
        return checkpoint.random

    def _check(self) -> None:
        if self._folder and (problem := self._folder.problem):
            self._folder.problem = ""
            raise CheckpointError(problem)

    def commit(self) -> None:
        """`State.commit`, which also offers the commit to the disk, and ends the job after a signal."""
        with self._folder.resting() if self._folder else contextlib.nullcontext():
            received = self._save_and_offer()
        if received:
            self._stop.request(received)
            self._together("last commit", self.flush)
            if basics.rank() == 0:
                say(f"{signal.Signals(received).name}: saved commit {self._state._commits} in {self._path}.")
            raise SystemExit(128 + received)

    def _save_and_offer(self) -> int:
        """Returns the signal that some rank has received, or 0."""
        state, values = self._state, dict[str, Snapshot]()
        state.save()
        state._commits += 1

        def report() -> tuple[int, Any]:
            self._check()
            values.update(_storable(state))
            return self._stop.received, randomness.capture()

        self._stop.listen()
        cards = self._together("commit", report)
        received = next((received for received, _ in cards.values() if received), 0)
        try:
            state.check_host_updates()
        except HostsUpdatedInterrupt:
            if not received:
                raise
        finally:  # last, since the writer competes for the interpreter
            if self._folder:
                random = [cards[rank][1] if rank in cards else None for rank in range(basics.size())]
                self._folder.offer(Checkpoint(state._commits, values, random))
        return received

    def flush(self) -> None:
        if self._folder:
            self._folder.flush()
            self._check()

    def close(self) -> None:
        """Finish writing, and give up the directory. Not collective, and it does not raise."""
        if self._folder:
            self._folder.close()
            if self._folder.problem:
                say(self._folder.problem)
            self._folder = None
