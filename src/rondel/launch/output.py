"""The ranks' output: whole lines with a prefix, copies in files, and a failed rank's traceback."""

import contextlib
import io
import os
import re
import select
import sys
import threading
import time
from collections import defaultdict, deque
from pathlib import Path
from typing import TextIO

from rondel.launch.job_spec import JobSpec, LaunchError, system_path
from rondel.launch.screen import MAX_LINE, Pane, Screen
from rondel.net import wire

_STREAMS = ("stdout", "stderr")
_LINE = re.compile(rb"([^\r\n]*)(\r*\n|\r)")
_TRACEBACK = re.compile(rb"Traceback \(most recent call last\)|Fatal Python error")
_CHAINED = re.compile(rb"During handling of the above exception|The above exception was the direct cause")
_MPI_TAG = re.compile(rb"\[(\d+)\]<std")
_RECENT_SECONDS = 30


def _is_real(file: TextIO) -> bool:
    """False in a notebook, and after a redirection inside Python."""
    return file is sys.__stdout__ or file is sys.__stderr__


def _write(file: TextIO, data: bytes) -> None:
    if not _is_real(file):
        file.write(data.decode(errors="replace"))
        file.flush()
        return
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(file.fileno(), view) :]
        except BlockingIOError:  # another program has made the terminal non-blocking
            wire.ready(file.fileno(), select.POLLOUT, 1)


class Stream:
    """One rank's stdout or stderr."""

    def __init__(self) -> None:
        self.pane = Pane()
        self.tail: deque[tuple[float, bytes]] = deque(maxlen=500)
        self._rest = b""
        self._returned = False

    def cut(self, data: bytes) -> tuple[bool, list[bytes]]:
        """Returns whether `data` begins with the line feed for a line that a carriage return has ended, and
        the lines that `data` finishes, each with its line feed or carriage return."""
        data = self._rest + data
        if closes := self._returned and re.match(rb"\r*\n", data):
            data, self._returned = data[closes.end() :], False
        if len(data) > MAX_LINE and b"\n" not in data:
            data += b"\n"
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._rest = data[end:]
        lines = [text + ending[-1:] for text, ending in _LINE.findall(data[:end]) if text or ending != b"\r"]
        if lines:
            self._returned = lines[-1].endswith(b"\r")
        return bool(closes), lines

    def unfinished(self) -> bool:
        return bool(self._rest or self._returned)


class Output:
    """Any thread may call. `broken` is set when nobody reads the launcher's output any more."""

    def __init__(self, job: JobSpec) -> None:
        self.broken = False
        self._job = job
        self._lock = threading.RLock()
        self._files = {name: getattr(sys, name) or io.StringIO() for name in _STREAMS}  # None if closed
        self._terminal = [
            name
            for name, file in self._files.items()
            if _is_real(file) and file.isatty() and os.environ.get("TERM") != "dumb"
        ]
        self._screen = Screen(lambda data: self._put(self._terminal[0], data))
        self._streams = defaultdict[tuple[int, str], Stream](Stream)
        self._ranks: dict[int, int] = {}  # of the processes of an elastic job, by their numbers
        self._active: set[tuple[int, str]] = set()  # streams whose pane holds something
        self._on_bar: tuple[int, str] | None = None  # the stream whose progress bar was written last
        self._paths: dict[tuple[int, str], Path | None] = {}
        for rank in range(job.size):
            self._create_files(rank)

    def _create_files(self, rank: int) -> None:
        if not self._job.output_directory or (rank, "stdout") in self._paths:
            return
        directory = Path(system_path(self._job.output_directory)).absolute()
        folder = directory / f"rank.{rank:0{len(str(self._job.size - 1))}}"
        try:
            for name in _STREAMS:
                path = folder / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(b"")
                self._paths[rank, name] = path
        except OSError as error:
            raise LaunchError(f"cannot write output to {error.filename}: {error.strerror}.") from None

    def show_as(self, number: int, rank: int) -> None:
        """From now on, the process with this number has this rank."""
        self._create_files(rank)
        self._ranks[number] = rank

    def rank_of(self, number: int) -> int:
        return self._ranks.get(number, number)

    def forget(self) -> None:
        """What the ranks have written so far belongs to an earlier attempt."""
        with self._lock:
            self._streams.clear()
            self._ranks.clear()

    def _prefix(self, rank: int, name: str) -> bytes:
        stamp = time.asctime() if self._job.timestamps else ""
        labelled = self._job.labels and not self._job.mpi_ranks
        return (f"{stamp}[{self.rank_of(rank)}]<{name}>:" if labelled else stamp).encode()

    def _put(self, name: str, data: bytes) -> None:
        try:
            _write(self._files[name], data)
        except OSError as error:
            # After a hang-up or on a full disk the training is still worth more than its log.
            self.broken |= isinstance(error, BrokenPipeError)

    def _size(self) -> os.terminal_size:
        with contextlib.suppress(OSError):
            size = os.get_terminal_size(self._files[self._terminal[0]].fileno())
            if size.columns and size.lines:
                return size
        return os.terminal_size((80, 24))

    def variables(self) -> dict[str, str]:
        """Tells progress bars how much room the prefix leaves them."""
        if not self._terminal:
            return {}
        room = self._size().columns - len(self._prefix(self._job.size - 1, "stderr"))
        return {"COLUMNS": str(max(room, 20)), "LINES": str(self._size().lines)}

    def _label(self, key: tuple[int, str], lines: list[bytes], end: bytes = b"\n") -> bytes:
        prefix = self._prefix(*key)
        return b"".join(prefix + line + end for line in lines)

    def _draw(self, finished: bytes) -> None:
        live = [
            self._prefix(*key) + row for key in sorted(self._active) for row in self._streams[key].pane.live()
        ]
        self._screen.draw(finished, live[: self._size().lines - 1])

    def feed(self, rank: int, name: str, data: bytes) -> None:
        key = rank, name
        with self._lock:
            self._log(key, data)
            if name in self._terminal:
                self._active.add(key)
                if done := self._streams[key].pane.feed(data):
                    other = rank, _STREAMS[name == "stdout"]  # its finished bar came before these lines
                    pane = self._streams[other].pane
                    self._draw(self._label(other, pane.release(pane.cursor)) + self._label(key, done))

    def _log(self, key: tuple[int, str], data: bytes) -> None:
        """Pass whole lines to all that is not a terminal."""
        stream = self._streams[key]
        closes, lines = stream.cut(data)
        if closes:
            self._copy(key, b"\n")
            if self._on_bar == key:
                self._plain(key, b"\n")
        if lines:
            if key[1] == "stderr":
                now = time.monotonic()
                stream.tail.extend((now, line) for line in lines if line.endswith(b"\n"))
            text = self._label(key, lines, b"")
            if self._job.mpi_ranks:
                for line in lines:
                    if tag := _MPI_TAG.match(line):
                        self._copy((int(tag[1]), key[1]), self._label(key, [line], b""))
            else:
                self._copy(key, text)
            if key[1] not in self._terminal:
                self._plain(key, text)

    def _plain(self, key: tuple[int, str], text: bytes) -> None:
        if self._on_bar and self._on_bar != key:
            self._put(self._on_bar[1], b"\n")
        self._put(key[1], text)
        self._on_bar = key if text.endswith(b"\r") else None

    def _copy(self, key: tuple[int, str], text: bytes) -> None:
        key = self.rank_of(key[0]), key[1]
        if not (path := self._paths.get(key)):
            return
        try:
            with path.open("ab") as file:  # not kept open: a large job has more ranks than descriptors
                file.write(text)
        except OSError as error:
            self._paths[key] = None
            self.say(f"no more output goes to {path}: {error.strerror}.")

    def refresh(self) -> None:
        """Redraw the progress bars. Call several times a second."""
        if self._active and self._lock.acquire(blocking=False):
            try:
                panes = {key: self._streams[key].pane for key in sorted(self._active)}
                finished = b"".join(self._label(key, pane.settle()) for key, pane in panes.items())
                self._active = {key for key, pane in panes.items() if pane.cursor or pane.live()}
                self._draw(finished)
            finally:
                self._lock.release()

    def end(self, rank: int) -> None:
        """Finish the lines that a rank has left open."""
        with self._lock:
            for name in _STREAMS:
                stream = self._streams[rank, name]
                if stream.unfinished():
                    self._log((rank, name), b"\n")
                if left := stream.pane.live():
                    stream.pane = Pane()
                    self._draw(self._label((rank, name), left))

    def say(self, text: str, traceback_of: int | None = None) -> None:
        data = f"rondel: {text}\n".encode(errors="backslashreplace")
        with self._lock:
            if traceback_of is not None and (lines := self._last_traceback(traceback_of)[1]):
                data += self._label((traceback_of, "stderr"), lines, b"")
            if "stderr" in self._terminal:
                self._draw(data)
            else:
                self._plain((-1, "stderr"), data)

    def _last_traceback(self, rank: int) -> tuple[float | None, list[bytes]]:
        """When the rank's last traceback began, and its lines. Without one, the last few lines."""
        tail = list(self._streams[rank, "stderr"].tail)
        tail = [(at, line) for at, line in tail if at > time.monotonic() - _RECENT_SECONDS]
        lines = [line for _, line in tail]
        starts = [at for at, line in enumerate(lines) if _TRACEBACK.search(line)]
        if not starts:
            return None, lines[-5:]
        start = starts.pop()
        while starts and _CHAINED.search(b"".join(lines[max(0, start - 3) : start])):
            start = starts.pop()
        return tail[start][0], lines[start:]

    def raised(self) -> dict[int, float]:
        """For each rank that has just printed a traceback, when."""
        times = {
            rank: self._last_traceback(rank)[0] for rank, name in list(self._streams) if name == "stderr"
        }
        return {rank: time for rank, time in times.items() if time is not None}
