"""A directory of checkpoints, for the process that writes there: its lock, its files, the writer thread."""

import contextlib
import errno
import fcntl
import json
import math
import os
import shutil
import socket
import threading
import time
from pathlib import Path
from typing import Any

from rondel import settings
from rondel.elastic import checkpoint, finite, folder, reading
from rondel.elastic.checkpoint import Checkpoint, CheckpointError, CorruptCheckpoint
from rondel.text.messages import say, say_once

_LOCK_SECONDS = 3.0  # a job that has just been killed may hold the lock for a moment more


def _holder(descriptor: int) -> dict[str, Any]:
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(os.pread(descriptor, 4096, 0)))
    return {}


def _lock(descriptor: int, path: Path, job: str) -> bool:
    """False if another process of the same job holds it."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, forks do not inherit it
            return True
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                say_once(f"{path} cannot be locked ({error.strerror}). See to it that no other job uses it.")
                return True
        if (holder := _holder(descriptor)).get("job") == job:
            return False
        if time.monotonic() > deadline:
            raise CheckpointError(
                f"another job (process {holder.get('pid')} on {holder.get('host')}) writes checkpoints to "
                f"{path}. End it, or give this job a directory of its own."
            )
        time.sleep(0.05)  # lockf has no timeout


def _remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        if path.is_dir():  # renamed first, so that half of it is not taken for a damaged checkpoint
            shutil.rmtree(path.rename(path.with_suffix(f".{os.urandom(4).hex()}.part")))
        else:
            path.unlink()


def _sync(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems have no such call
            raise
    finally:
        os.close(descriptor)


def claim(path: Path, job: str, token: str, first: bool) -> "Directory | None":
    """Lock the directory. Rank 0 is `first`; another rank gets None if the job already writes there."""
    with contextlib.ExitStack() as unless_claimed:
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        unless_claimed.callback(os.close, descriptor)
        if not first and _holder(descriptor).get("token") == token:
            return None
        if _lock(descriptor, path, job):
            for unfinished in path.glob("commit-*.part"):
                _remove(unfinished)
        elif not first:  # rank 0 goes on: the holder is on a host that the job has lost
            return None
        holder = {"job": job, "token": token, "host": socket.gethostname(), "pid": os.getpid()}
        os.pwrite(descriptor, json.dumps(holder).encode().ljust(511) + b"\n", 0)
        os.fsync(descriptor)
        unless_claimed.pop_all()
    return Directory(path, descriptor)


def _reserve(queued: Checkpoint, reserved: bool) -> None:
    for snapshot in queued.snapshots().values():
        snapshot.reserved = reserved


class Directory:
    """Ranks that only write their parts of checkpoints have no `lock`."""

    def __init__(self, path: Path, lock: int | None = None) -> None:
        self.path, self._lock = path, lock
        self.damaged: list[Path] = []
        self.never_finite: set[finite.Place] = set()  # such as a mask of infinities
        self._failure = ""  # of a write, until it is reported
        self._kept, self._interval = settings.checkpoints_kept(), settings.checkpoint_interval()
        self._changed = threading.Condition()
        self._writing: Checkpoint | None = None
        self._waiting: Checkpoint | None = None
        self._due = -math.inf  # when the next write may begin
        self._closed = False
        self._writer = threading.Thread(target=self._write_all, name="rondel-checkpoints", daemon=True)
        self._writer.start()

    def newest(self) -> tuple[Checkpoint, Path] | None:
        for _, path, _ in reading.entries(self.path):
            try:
                if path not in self.damaged:
                    return reading.read(path), path
            except CorruptCheckpoint as error:
                self.pass_over(path, str(error))
        return None

    def pass_over(self, path: Path, why: str) -> None:
        say(f"{why} Trying the one before.")
        self.damaged.append(path)

    def set_aside_damaged(self) -> None:
        """Rename them, or they would count among the files that are kept."""
        while self.damaged:
            _remove(aside := (path := self.damaged.pop()).with_suffix(".damaged"))
            path.rename(aside)

    def ready(self) -> bool:
        """Whether a write could begin now."""
        return not self._writing and time.monotonic() >= self._due

    def submit(self, newest: Checkpoint | None, all_ready: bool = False) -> None:
        """Queue a checkpoint, in place of one whose write has not begun.

        All ranks must write their parts of the same commit. So a part is written at once if they are
        `all_ready`, and otherwise only by `flush`.
        """
        with self._changed:
            if self._waiting:
                _reserve(self._waiting, False)
            self._waiting = newest
            if newest:
                _reserve(newest, True)
                if all_ready:
                    self._begin()
                elif not self._writing:
                    self._changed.notify_all()

    def _begin(self) -> None:
        self._writing, self._waiting, self._due = self._waiting, None, time.monotonic() + self._interval
        self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            while self._writing or self._waiting:
                self._changed.wait() if self._writing else self._begin()

    def raise_failure(self) -> None:
        if failure := self._failure:
            self._failure = ""
            raise CheckpointError(failure)

    def close(self) -> None:
        if self._writer.is_alive():  # false in a forked child, whose sys.exit comes through here
            self.flush()
            with self._changed:
                self._closed = True
                self._changed.notify_all()
            self._writer.join()
        if self._lock is not None:
            os.close(self._lock)
        if self._failure:
            say(self._failure)

    def _next(self) -> Checkpoint | None:
        with self._changed:
            while not self._writing and not self._closed:
                if not self._waiting or isinstance(self._waiting, folder.Part):
                    self._changed.wait()
                elif (delay := self._due - time.monotonic()) > 0:
                    self._changed.wait(min(delay, threading.TIMEOUT_MAX))
                else:
                    self._begin()
            return self._writing

    def _write_all(self) -> None:
        while taken := self._next():
            try:
                self._write(taken)
            except Exception as error:
                why = error.strerror if isinstance(error, OSError) else repr(error)
                self._failure = (
                    f"commit {taken.commit} could not be written to {self.path} on {socket.gethostname()}: "
                    f"{why}. Earlier checkpoints are unharmed. Mend that, and run the job again."
                )
            with self._changed:
                _reserve(taken, False)
                self._writing = None
                self._changed.notify_all()

    def _write(self, taken: Checkpoint) -> None:
        flawed = {name for name, _ in finite.flawed(taken.snapshots()) - self.never_finite}
        if isinstance(taken, folder.Part):
            draft = self.path / f"commit-{taken.commit:09}.{taken.token}.part"
            if (everyones := folder.write(draft, taken, flawed)) is not None:
                _sync(draft)
                self._publish(draft, taken.commit, everyones)
            return
        draft = self.path / f"commit-{taken.commit:09}.{os.urandom(4).hex()}.part"
        try:
            checkpoint.write_new(draft, taken)
            self._publish(draft, taken.commit, flawed)
        finally:
            draft.unlink(missing_ok=True)

    def _publish(self, draft: Path, commit: int, flawed: set[str]) -> None:
        final = self.path / reading.name(commit, not flawed)
        if final.is_dir() or draft.is_dir():  # only a file can replace a file
            _remove(final)
        draft.rename(final)
        _sync(self.path)  # make the rename durable before an older one is deleted
        entries = [each for each in reading.entries(self.path) if each.commit <= commit]
        last_finite = next((each for each in entries if each.finite), None)
        for each in entries[self._kept :]:
            if each is not last_finite:
                _remove(each.path)
        if flawed:
            kept = (
                f"The last finite checkpoint, {last_finite.path}, is kept"
                if last_finite
                else "No checkpoint is finite"
            )
            say_once(f"state.{min(flawed)} has come to hold NaN or infinity. {kept}.")
