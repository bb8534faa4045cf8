"""A directory of checkpoints, for the process that writes there: its lock, its files, the writer thread."""

import contextlib
import errno
import fcntl
import json
import os
import queue
import re
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rondel import settings
from rondel.elastic import checkpoint
from rondel.elastic.checkpoint import Checkpoint, CheckpointError, CorruptCheckpoint
from rondel.text.messages import say, say_once

_NAME = re.compile(r"commit-([0-9]+)\.ckpt")
_LOCK_SECONDS = 3.0  # a job that has just been killed may hold the lock for a moment more
_MAX_PAUSE_SECONDS = 0.5  # or a commit that waits for a stuck rank would block the write of the one before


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
                unfinished.unlink(missing_ok=True)
        elif not first:  # rank 0 goes on: the holder is on a host that the job has lost
            return None
        holder = {"job": job, "token": token, "host": socket.gethostname(), "pid": os.getpid()}
        os.pwrite(descriptor, json.dumps(holder).encode().ljust(511) + b"\n", 0)
        os.fsync(descriptor)
        unless_claimed.pop_all()
    return Directory(path, descriptor)


def _reserve(queued: Checkpoint, reserved: bool) -> None:
    for snapshot in queued.values.values():
        snapshot.reserved = reserved


class Directory:
    def __init__(self, path: Path, lock: int) -> None:
        self.path, self._lock = path, lock
        self._failure = ""  # of a write, until it is reported
        self.damaged: list[Path] = []
        self._kept = settings.checkpoints_kept()
        self._queue: queue.Queue[Checkpoint | None] = queue.Queue()  # None ends the writer
        self._may_write = threading.Event()
        self._may_write.set()
        self._writer = threading.Thread(target=self._write_queued, name="rondel-checkpoints", daemon=True)
        self._writer.start()

    def _files(self) -> list[tuple[int, Path]]:
        """The newest first."""
        matches = filter(None, map(_NAME.fullmatch, os.listdir(self.path)))
        return sorted(((int(match[1]), self.path / match[0]) for match in matches), reverse=True)

    def newest(self) -> tuple[Checkpoint, Path] | None:
        for _, path in self._files():
            try:
                return checkpoint.read(path), path
            except CorruptCheckpoint as error:
                say(f"{error} Trying the one before.")
                self.damaged.append(path)
        return None

    def set_aside_damaged(self) -> None:
        """Rename them, or they would count among the files that are kept."""
        while self.damaged:
            (path := self.damaged.pop()).rename(path.with_suffix(".damaged"))

    def submit(self, newest: Checkpoint | None) -> None:
        """Queue a checkpoint, in place of one whose write has not begun."""
        with contextlib.suppress(queue.Empty):
            if skipped := self._queue.get_nowait():
                self._release(skipped)
        if newest:
            _reserve(newest, True)
            self._queue.put(newest)

    def _release(self, taken: Checkpoint) -> None:
        _reserve(taken, False)
        self._queue.task_done()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Drop the queued checkpoint and pause the writer, so that a commit has their memory and CPU."""
        self.submit(None)
        self._may_write.clear()
        try:
            yield
        finally:
            self._may_write.set()

    def _wait_while_paused(self) -> None:
        if not self._may_write.wait(_MAX_PAUSE_SECONDS):
            self._may_write.set()

    def flush(self) -> None:
        self._queue.join()

    def raise_failure(self) -> None:
        if failure := self._failure:
            self._failure = ""
            raise CheckpointError(failure)

    def close(self) -> None:
        if self._writer.is_alive():  # false in a forked child, whose sys.exit comes through here
            self._queue.put(None)
            self._writer.join()
        os.close(self._lock)
        if self._failure:
            say(self._failure)

    def _write_queued(self) -> None:
        while taken := self._queue.get():
            try:
                self._write(taken)
            except Exception as error:
                why = error.strerror if isinstance(error, OSError) else repr(error)
                self._failure = (
                    f"commit {taken.commit} could not be written to {self.path} on {socket.gethostname()}: "
                    f"{why}. Earlier checkpoints are unharmed. Mend that, and run the job again."
                )
            self._release(taken)

    def _write(self, taken: Checkpoint) -> None:
        final = self.path / f"commit-{taken.commit:09}.ckpt"
        unfinished = final.with_suffix(f".{os.urandom(4).hex()}.part")
        try:
            with unfinished.open("xb", buffering=1 << 18) as file:
                checkpoint.write(file, taken, self._wait_while_paused)
                file.flush()
                os.fsync(file.fileno())
            unfinished.rename(final)
        finally:
            unfinished.unlink(missing_ok=True)
        directory = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(directory)  # make the rename durable before an older file is deleted
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems have no such call
                raise
        finally:
            os.close(directory)
        for path in [path for commit, path in self._files() if commit <= taken.commit][self._kept :]:
            path.unlink(missing_ok=True)
