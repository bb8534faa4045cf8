"""The collective side of checkpoints: who writes, resuming, committing. One rank's error raises on all."""

import contextlib
import os
import signal
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Protocol

from torch import Tensor

from rondel.agreement.notes import Notes, distinct
from rondel.bootstrap import elastic_client
from rondel.elastic import directory, finite, folder, reading, rng, world
from rondel.elastic.checkpoint import Checkpoint, CheckpointError, CorruptCheckpoint, from_header
from rondel.elastic.signals import GracefulStop
from rondel.elastic.snapshot import Snapshot
from rondel.errors import HorovodInternalError
from rondel.runtime import job
from rondel.text.messages import say


class _State(Protocol):
    _never_finite: set[finite.Place] | None

    def _snapshots(self) -> dict[str, Snapshot]: ...
    def _own_snapshots(self) -> dict[str, Snapshot]: ...
    def _shard_templates(self) -> dict[str, Tensor | None]: ...
    def _load(self, values: dict[str, Any]) -> None: ...
    def _save_commit(self) -> int: ...


class Checkpointer:
    """Rank 0 writes, and so does the first rank of each host that does not see rank 0's directory.

    A state with shards or with ranks' own values is written in parts, one by each rank.
    """

    def __init__(self, path: Path, stop: GracefulStop, state: _State) -> None:
        self._path, self.stop, self._state = path, stop, state
        self._job_id = os.urandom(8).hex()
        self._token = ""  # of the present set of ranks
        self._directory: directory.Directory | None = None  # on the ranks that write
        self._writers: tuple[int, ...] = ()  # those that hold a lock
        self._in_parts = self.used = False
        self._own_random: dict[str, Any] = {}  # as the writers know it
        self._random: list[Any] = []

    def _storable(self) -> tuple[dict[str, Snapshot], dict[str, Snapshot]]:
        """What all ranks have in common, and this rank's own values."""
        common, own = self._state._snapshots(), self._state._own_snapshots()
        for name, snapshot in (common | own).items():
            for keys, value in snapshot.opaque:
                raise CheckpointError(
                    f"state.{name}{''.join(f'[{key!r}]' for key in keys)} is a {type(value).__name__}. A "
                    "checkpoint cannot hold that, because loading one runs no code. Keep tensors, arrays, "
                    "numbers, strings, lists and dicts in the state, or objects with state_dict() and "
                    "load_state_dict()."
                )
        if not self._in_parts and (apart := [*own, *(name for name in common if common[name].sharded)]):
            if len(self._writers) > 1:
                raise CheckpointError(
                    f"each rank writes its own part of state.{apart[0]}, but the hosts do not share "
                    f"{self._path}. Use a directory on a shared file system."
                )
            self._in_parts = bool(self._writers)
        return common, own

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
        joined, token = world.current(), os.urandom(8).hex()
        self._writers, self._in_parts, self._own_random, self._random = (), False, {}, [None] * joined.size

        def check() -> None:
            common, own = self._storable()
            if self._state._never_finite is None:
                self._state._never_finite = finite.flawed(common | own)

        def claim(wanted: bool) -> tuple[str, str] | None:
            if wanted:
                self._use(directory.claim(self._path, self._job_id, token, first=joined.rank == 0))
            return (self._job_id, token) if self._directory else None

        self._on_all_ranks("state", check)
        self._job_id, token = self._on_all_ranks("claim", lambda: claim(joined.rank == 0))[0]
        claims = self._on_all_ranks("claim", lambda: claim(0 < joined.rank == joined.info.host[0]))
        self._writers, self._token = tuple(rank for rank, claimed in claims.items() if claimed), token
        self._on_all_ranks("state", check)

    def _use(self, opened: directory.Directory | None) -> None:
        self._directory = opened
        if opened:
            opened.never_finite = self._state._never_finite or set()

    def _newest(self) -> tuple[Checkpoint, Path, int] | None:
        """The newest whole checkpoint of any host, and the rank that has read it."""
        own: tuple[Checkpoint, Path] | None = None

        def look() -> tuple[int, bool]:
            nonlocal own
            own = self._directory.newest() if self._directory else None
            return own[0].commit if own else 0, bool(self._directory and self._directory.damaged)

        def verify(path: Path) -> str:
            try:
                folder.verify(path, world.rank(), world.size())
            except CorruptCheckpoint as error:
                return str(error)
            return ""

        while True:
            seen = self._on_all_ranks("newest checkpoint", look)
            source = max(seen, key=lambda rank: seen[rank][0])
            if not seen[source][0]:
                if any(damaged for _, damaged in seen.values()):
                    raise CheckpointError(
                        f"every checkpoint in {self._path} is damaged. "
                        "To start from the beginning, remove them."
                    )
                return None
            own = own if world.rank() == source else None  # frees an older one
            # The tensors travel apart from the header, since pickling them would take several copies.
            found = own and (own[0].header(), own[1], own[1].is_dir())
            header, path, in_parts = world.broadcast_object(found, source, "checkpoint")
            if in_parts and (damage := max(self._on_all_ranks("verify", partial(verify, path)).values())):
                if own and self._directory:
                    self._directory.pass_over(path, damage)
                continue
            checkpoint = own[0] if own else from_header(header)
            world.broadcast_tensors(enumerate(checkpoint.data()), source)
            return checkpoint, path, source

    def resume(self) -> tuple[int, list[Any]] | None:
        """Load the newest whole checkpoint. Returns its commit and its random states."""
        if not (found := self._newest()):
            return None
        checkpoint, path, source = found

        def install() -> None:
            try:
                if path.is_dir():
                    values = folder.complete(path, checkpoint, world.rank(), self._state._shard_templates)
                else:
                    values = checkpoint.take_values()
                self._state._load(values)
            except (CheckpointError, HorovodInternalError):
                raise
            except (ValueError, LookupError, TypeError, RuntimeError) as error:
                raise CheckpointError(
                    f"{path} does not fit this state: {error}\nFor another model, use another directory."
                ) from error
            if self._directory:
                self._directory.set_aside_damaged()

        self._on_all_ranks("load", install)
        if world.rank() == source:
            before = len(checkpoint.random)
            note = "" if before == world.size() else f" It was written at a world size of {before}."
            if not reading.find(path)[0].finite:
                note += (
                    " It holds NaN or infinity. To go back to the last finite one, remove *.nonfinite.ckpt."
                )
            say(f"resuming from {path} on {socket.gethostname()}.{note}")
        self._note_use()
        return checkpoint.commit, checkpoint.random

    def _note_use(self) -> None:
        if not self.used and world.rank() == 0:
            elastic_client.report("checkpoints")
        self.used = True

    def commit(self, update: int) -> int:
        """Save the state and queue its write. Exits if any rank got a signal. Returns rank 0's `update`."""
        if self._directory:
            self._directory.submit(None)  # which frees its memory for this commit
        number, random = self._state._save_commit(), rng.capture()
        drawn = {name: state for name, state in random.items() if state != self._own_random.get(name)}
        self.stop.install_handlers()
        self._note_use()
        stored: list[dict[str, Snapshot]] = []

        def report() -> tuple[int, int, bool, bool]:
            stored.extend(self._storable())
            if self._directory:
                self._directory.raise_failure()
            busy = self._in_parts and self._directory and not self._directory.ready()
            return self.stop.received, update if world.rank() == 0 else 0, bool(busy), bool(drawn)

        reports = [result for result, _ in distinct(self._agree("commit", report))]
        received, update, busy, any_drawn = map(max, zip(*reports, strict=True))
        common, own = stored
        if self._in_parts:
            part = folder.Part(
                number, common, [rng.encode(random)], own, world.rank(), world.size(), self._token
            )
            self._use(self._directory or directory.Directory(self._path))
            assert self._directory
            self._directory.submit(part, all_ready=not busy)
        else:
            if any_drawn:
                changes = world.gather(rng.encode(drawn), "random states", self._writers)
                self._random = [
                    (last or {}) | changes.get(rank, {}) or None for rank, last in enumerate(self._random)
                ]
                self._own_random = random
            if self._directory:
                self._directory.submit(Checkpoint(number, common, self._random))
        if received:
            self._stop(received, number)
        return int(update)

    def _stop(self, received: int, commit: int) -> NoReturn:
        self.stop.request(received)
        self._agree("last commit", self.flush)
        if world.rank() == 0:
            say(f"{signal.Signals(received).name}: saved commit {commit} in {self._path}.")
        self.stop.call_deferred()
        with contextlib.suppress(HorovodInternalError):  # a launcher may end all ranks once one has exited
            world.exchange(None, "handlers")
        self.stop.exit()

    def flush(self) -> None:
        if self._directory:
            self._directory.flush()
            self._directory.raise_failure()

    def finish(self) -> None:
        """When training has ended well. The last commit is then on the disk, with every rank's part."""
        if self._in_parts and job.current:
            self._agree("last commit", self.flush)
        else:
            self.flush()

    def close(self) -> None:
        """Finish writing, and unlock the directory. Not collective, and it does not raise."""
        if self._directory:
            self._directory.close()
            self._directory = None
