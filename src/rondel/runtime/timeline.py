"""Writes Horovod's timeline: a trace in Chrome's format, which Perfetto opens."""

import json
import os
import threading
import time
from typing import Any


class Timeline:
    def __init__(self, path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
        self._file = open(path, "w", buffering=1)  # noqa: SIM115 (it stays open until `close`)
        self._lock = threading.Lock()
        self._mark_cycles = mark_cycles
        self._start = time.monotonic()
        self._rows: dict[str, int] = {}
        arguments = {"name": "rondel", "start_time_since_epoch_in_micros": time.time_ns() // 1000}
        self._file.write("[" + json.dumps({"name": "process_name", "ph": "M", "pid": 0, "args": arguments}))

    def _write(self, **record: Any) -> None:
        self._file.write(",\n" + json.dumps(record))

    def record(self, kind: str, name: str | None, posted: float, started: float, ended: float) -> None:
        """Add a call that waited for the other ranks from `posted`, and moved data from `started`."""
        row = f"{kind}.{name or 'noname'}"
        first, second, third = (round(max(0, at - self._start) * 1e6) for at in (posted, started, ended))
        with self._lock:
            if self._file.closed:
                return
            if row not in self._rows:
                self._rows[row] = len(self._rows) + 1
                self._write(name="process_name", ph="M", pid=self._rows[row], args={"name": row})
            where = {"pid": self._rows[row], "tid": 1}
            self._write(name=f"NEGOTIATE_{kind.upper()}", ph="X", ts=first, dur=second - first, **where)
            self._write(name=kind.upper(), ph="X", ts=second, dur=third - second, **where)
            if self._mark_cycles:  # there is no polling cycle; each agreed call starts one
                self._write(name="CYCLE_START", ph="i", s="g", ts=second, pid=0, tid=1)

    def close(self) -> None:
        with self._lock:
            self._file.write("]\n")
            self._file.close()
