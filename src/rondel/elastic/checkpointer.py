"""The collective side of checkpoints: who writes, resuming, committing. One rank's error raises on all."""

import contextlib
import os
import signal
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rondel.agreement.notes import Notes, distinct
from rondel.elastic import directory, rng, world
from rondel.elastic.checkpoint import Checkpoint, CheckpointError, from_header
from rondel.elastic.signals import GracefulStop
from rondel.elastic.snapshot import Snapshot
from rondel.errors import HostsUpdatedInterrupt
from rondel.text.messages import say


class Checkpointer:
    """Rank 0 writes, and so does the first rank of each host that does not see rank 0's directory."""

    def __init__(self, path: Path, stop: GracefulStop, snapshots: Callable[[], dict[str, Snapshot]]) -> None:
        self._path, self.stop, self._snapshots = path, stop, snapshots
        self._job_id = os.urandom(8).hex()
        self._directory: directory.Directory | None = None  # on the ranks that write
        self._writers: tuple[int, ...] = ()

    def _storable(self) -> dict[str, Snapshot]:
        snapshots = self._snapshots()
        for name, snapshot in snapshots.items():
            for keys, value in snapshot.opaque:
                raise CheckpointError(
                    f"state.{name}{''.join(f'[{key!r}]' for key in keys)} is a {type(value).__name__}. A "
                    "checkpoint cannot hold that, because loading one runs no code. Keep tensors, arrays, "
                    "numbers, strings, lists and dicts in the state, or objects with state_dict() and "
                    "load_state_dict()."
                )
        return snapshots

    def _agree(self, name: str, work: Callable[[], Any]) -> Notes:
        """Do `work` on all ranks. Each rank's note is its result, a plain value, and None."""
        result = problem = None
        try:
            result = work()
        except OSError as error:
            problem = f"checkpoints cannot be kept in {self._path} on {socket.gethostname()}: {error}."
        except CheckpointError as error:
            problem = str(error)
        reports = world.exchange((result, problem), name)
        if any(problem for _, problem in distinct(reports)):
            raise CheckpointError(next(reports[rank][1] for rank in sorted(reports) if reports[rank][1]))
        return reports

    def _on_all_ranks(self, name: str, work: Callable[[], Any]) -> dict[int, Any]:
        """The result of `work`, by rank."""
        return {rank: result for rank, (result, _) in sorted(self._agree(name, work).items())}

    def open(self) -> None:
        """Rank 0 leaves a new token in the directory, by which other hosts see whether they share it."""
        job, token = world.current(), os.urandom(8).hex()

        def claim(wanted: bool) -> tuple[str, str] | None:
            if wanted:
                self._directory = directory.claim(self._path, self._job_id, token, first=job.rank == 0)
            return (self._job_id, token) if self._directory else None

        self._on_all_ranks("state", lambda: bool(self._storable()))
        self._job_id, token = self._on_all_ranks("claim", lambda: claim(job.rank == 0))[0]
        claims = self._on_all_ranks("claim", lambda: claim(0 < job.rank == job.info.host[0]))
        self._writers = tuple(rank for rank, claimed in claims.items() if claimed)

    def resume(self, load: Callable[[dict[str, Any]], None]) -> tuple[int, list[Any]] | None:
        """Load the newest whole checkpoint of any host. Returns its commit and its random states."""
        own: tuple[Checkpoint, Path] | None = None

        def look() -> tuple[int, bool]:
            nonlocal own
            own = self._directory.newest() if self._directory else None
            return own[0].commit if own else 0, bool(self._directory and self._directory.damaged)

        seen = self._on_all_ranks("newest checkpoint", look)
        source = max(seen, key=lambda rank: seen[rank][0])
        if not seen[source][0]:
            if any(damaged for _, damaged in seen.values()):
                raise CheckpointError(
                    f"every checkpoint in {self._path} is damaged. To start from the beginning, remove them."
                )
            return None
        own = own if world.rank() == source else None  # frees an older one
        # The tensors travel apart from the header, since pickling them would take several copies.
        header, path = world.broadcast_object(own and (own[0].header(), own[1]), source, "checkpoint")
        checkpoint = own[0] if own else from_header(header)
        world.broadcast_tensors(enumerate(checkpoint.data()), source)

        def install() -> None:
            try:
                load({name: each.value(share=True) for name, each in checkpoint.values.items()})
            except (ValueError, LookupError, TypeError, RuntimeError) as error:
                raise CheckpointError(
                    f"{path} does not fit this state: {error}\nFor another model, use another directory."
                ) from error
            if self._directory:
                self._directory.set_aside_damaged()

        self._on_all_ranks("load", install)
        if own:
            before = len(checkpoint.random)
            note = "" if before == world.size() else f" It was written at a world size of {before}."
            say(f"resuming from {path} on {socket.gethostname()}.{note}")
        return checkpoint.commit, checkpoint.random

    def commit(self, save: Callable[[], int], check_host_updates: Callable[[], None]) -> None:
        """`save` returns the commit's number. Queues the write, and exits if any rank got a signal."""
        snapshots: dict[str, Snapshot] = {}

        def report() -> int:
            if self._directory:
                self._directory.raise_failure()
            snapshots.update(self._storable())
            return self.stop.received

        with self._directory.paused() if self._directory else contextlib.nullcontext():
            number = save()
            self.stop.install_handlers()
            received = max(received for received, _ in distinct(self._agree("commit", report)))
            states = world.gather(rng.get_state(), "random states", self._writers)
            try:
                check_host_updates()
            except HostsUpdatedInterrupt:
                if not received:
                    raise
            finally:  # last, since the writer thread competes for the GIL
                if self._directory:
                    random = [states.get(rank) for rank in range(world.size())]
                    self._directory.submit(Checkpoint(number, snapshots, random))
        if received:
            self.stop.request(received)
            self._agree("last commit", self.flush)
            if world.rank() == 0:
                say(f"{signal.Signals(received).name}: saved commit {number} in {self._path}.")
            raise SystemExit(128 + received)

    def flush(self) -> None:
        if self._directory:
            self._directory.flush()
            self._directory.raise_failure()

    def close(self) -> None:
        """Finish writing, and unlock the directory. Not collective, and it does not raise."""
        if self._directory:
            self._directory.close()
            self._directory = None
