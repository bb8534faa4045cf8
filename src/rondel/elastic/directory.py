"""One process's hold on a directory of checkpoints: the lock, the newest whole file, and the writer."""

import contextlib
import errno
import fcntl
import json
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rondel import settings
from rondel.text.messages import say, say_once
from rondel.torch.elastic import checkpoint
from rondel.torch.elastic.checkpoint import Checkpoint, CheckpointError, Damaged

_NAME = re.compile(r"commit-([0-9]+)\.ckpt")
_LOCK_SECONDS = 3.0  # a job that has just been killed may need a moment to let go
_REST_SECONDS = 0.5  # at most, or a commit that waits for a stuck rank would keep the last one off the disk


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
        time.sleep(0.05)


def claim(path: Path, job: str, mark: str, first: bool) -> "Folder | None":
    """Rank 0 claims `first`. Another host gets None if it shares its directory with one that has."""
    with contextlib.ExitStack() as unless_claimed:
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        unless_claimed.callback(os.close, descriptor)
        if not first and _holder(descriptor).get("mark") == mark:
            return None
        if _lock(descriptor, path, job):
            for unfinished in path.glob("commit-*.part"):
                unfinished.unlink(missing_ok=True)
        elif not first:  # rank 0 goes on: the holder is on a host that the job has lost
            return None
        holder = {"job": job, "mark": mark, "host": socket.gethostname(), "pid": os.getpid()}
        os.pwrite(descriptor, json.dumps(holder).encode().ljust(511) + b"\n", 0)
        os.fsync(descriptor)
        unless_claimed.pop_all()
    return Folder(path, descriptor)


def _lend(offer: Checkpoint | None, lent: bool) -> None:
    for snapshot in offer.values.values() if offer else ():
        snapshot.lent = lent


class Folder:
    """`problem` is set once a write has failed."""

    def __init__(self, path: Path, lock: int) -> None:
        self.path, self._lock = path, lock
        self.problem = ""
        self.damaged: list[Path] = []
        self._kept = settings.checkpoints_kept()
        self._changed = threading.Condition()
        self._waiting: Checkpoint | None = None
        self._busy = self._closed = False
        self._may_write = threading.Event()
        self._may_write.set()
        self._writer = threading.Thread(target=self._work, name="rondel-checkpoints", daemon=True)
        self._writer.start()

    def _files(self) -> list[tuple[int, Path]]:
        """The newest first."""
        matches = filter(None, map(_NAME.fullmatch, os.listdir(self.path)))
        return sorted(((int(match[1]), self.path / match[0]) for match in matches), reverse=True)

    def newest(self) -> tuple[Checkpoint, Path] | None:
        for _, path in self._files():
            try:
                return checkpoint.read(path), path
            except Damaged as error:
                say(f"{error} Trying the one before.")
                self.damaged.append(path)
        return None

    def set_aside_damaged(self) -> None:
        """Or they would count among those that are kept."""
        while self.damaged:
            (path := self.damaged.pop()).rename(path.with_suffix(".damaged"))

    def offer(self, offered: Checkpoint | None) -> None:
        """Replace what waits to be written."""
        with self._changed:
            _lend(self._waiting, False)
            _lend(offered, True)
            self._waiting = offered
            self._changed.notify_all()

    @contextlib.contextmanager
    def resting(self) -> Iterator[None]:
        """Free the memory of the commit that waits, and the writer's core, which a commit needs."""
        self.offer(None)
        self._may_write.clear()
        try:
            yield
        finally:
            self._may_write.set()

    def _give_way(self) -> None:
        if not self._may_write.wait(_REST_SECONDS):
            self._may_write.set()

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._waiting or self._busy))

    def close(self) -> None:
        if self._writer.is_alive():  # it is not in a forked child, whose sys.exit comes through here
            self.flush()
            with self._changed:
                self._closed = True
                self._changed.notify_all()
        os.close(self._lock)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if not (taken := self._waiting):
                    return
                self._waiting, self._busy = None, True
            try:
                self._write(taken)
            except Exception as error:
                why = error.strerror if isinstance(error, OSError) else repr(error)
                self.problem = (
                    f"commit {taken.commit} could not be written to {self.path} on {socket.gethostname()}: "
                    f"{why}. Earlier checkpoints are unharmed. Mend that, and run the job again."
                )
            with self._changed:
                _lend(taken, False)
                self._busy = False
                self._changed.notify_all()

    def _write(self, taken: Checkpoint) -> None:
        final = self.path / f"commit-{taken.commit:09}.ckpt"
        unfinished = final.with_suffix(f".{os.urandom(4).hex()}.part")
        try:
            with unfinished.open("xb", buffering=1 << 18) as file:
                checkpoint.write(file, taken, self._give_way)
                file.flush()
                os.fsync(file.fileno())
            unfinished.rename(final)
        finally:
            unfinished.unlink(missing_ok=True)
        directory = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(directory)  # the new name must last before an old one goes
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems have no such call
                raise
        finally:
            os.close(directory)
        for path in [path for commit, path in self._files() if commit <= taken.commit][self._kept :]:
            path.unlink(missing_ok=True)
