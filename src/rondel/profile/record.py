"""What a rank remembers of its steps: the whole run, the last 30 s, and a history of bounded length."""

import math
import operator
import os
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

import torch

from rondel.profile import workers
from rondel.profile.verdicts import COUNTED, TIMES, Summary
from rondel.system import machine, network

_MOST_POINTS = 200
_SAMPLES = 30  # of the system's counters, a second apart
_RECENT_SECONDS = 30


class Record:
    """Made by the thread that trains. Any thread may ask for a summary."""

    def __init__(self, interface: str | None, gpu: bool) -> None:
        """`interface` leads to the other hosts, if there are any."""
        self._interface, self._gpu, self._thread = interface, gpu, threading.get_native_id()
        self._nominal = network.nominal_rates(interface) if interface else {}
        self._cpus, self._quota = os.sched_getaffinity(0), machine.cpu_quota()
        self._latest: dict[str, float] = {}
        self._history, self._stride = [self._latest], 1  # the totals after every so many steps
        self._first = self._sample()
        self._samples, self._due = deque([self._first], _SAMPLES), 0.0

    def add(self, totals: dict[str, float]) -> None:
        """At the end of each step."""
        self._latest = totals.copy()
        if not totals["steps"] % self._stride:
            self._history.append(self._latest)
            if len(self._history) > _MOST_POINTS:
                self._history, self._stride = self._history[::2], 2 * self._stride
        if (now := time.monotonic()) > self._due:
            self._samples.append(self._sample())
            while self._samples[1]["time"] < now - _RECENT_SECONDS:  # steps are longer than a second
                self._samples.popleft()
            self._due = now + min(1, (now - self._first["time"]) / 4)  # more often at first

    def _sample(self) -> dict[str, Any]:
        schedule = machine.read(Path(f"/proc/self/task/{self._thread}/schedstat")).split()
        return self._latest | {
            "time": time.monotonic(),
            "queued": int(schedule[1]) / 1e9 if schedule else 0,  # ready to run, with no core free
            "sent": network.bytes_sent(self._interface) if self._interface else {},
            "workers": [*(workers.seconds or ())],
            "threads": torch.get_num_threads(),
        }

    def summary(self, recent: bool = False) -> Summary | None:
        start, end, latest = self._samples[0] if recent else self._first, self._samples[-1], self._latest
        if not (sampled := end.get("steps", 0) - start.get("steps", 0)):
            return None
        steps, cpus = latest["steps"] - start.get("steps", 0), self._cpus
        sent = {
            name: (count - start["sent"].get(name, count)) / sampled for name, count in end["sent"].items()
        }
        link = max(sent, key=sent.__getitem__, default="")
        return {name: (latest.get(name, 0) - start.get(name, 0)) / steps for name in COUNTED} | {
            "steps": steps,
            "gpu": self._gpu,
            "queued": 0 if self._gpu else (end["queued"] - start["queued"]) / (end["time"] - start["time"]),
            "workers": max(map(operator.sub, end["workers"], start["workers"]), default=0) / sampled,
            "threads": end["threads"],
            "cores": math.ceil(min(self._quota, len(cpus))),
            "cpus": f"{min(cpus)}+{len(cpus)}",
            "link": link,
            "sent": sent.get(link, 0),
            "nominal": self._nominal.get(link, 0),
        }

    def history(self) -> list[list[float]]:
        """Steps and TIMES so far, at up to 200 points."""
        points = self._history + [self._latest] * (self._latest is not self._history[-1])
        return [[round(point.get(name, 0), 6) for name in ("steps", *TIMES)] for point in points]
