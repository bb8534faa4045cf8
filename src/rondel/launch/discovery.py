"""Which slots an elastic job may use: those that the discovery script lists, less those that have failed."""

import contextlib
import math
import os
import random
import signal
import subprocess
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable

from rondel.launch import hosts
from rondel.launch.agent import in_thread
from rondel.launch.hosts import Host
from rondel.launch.job_spec import Elastic

Place = tuple[str, int]  # a host's name, and a slot there

_PAUSE_SECONDS = 1.0
_SCRIPT_SECONDS = 60.0


class Discovery:
    """`hosts` is the newest answer, or None before the first. If that one fails, `problem` says why."""

    def __init__(self, rules: Elastic, say: Callable[[str], None]) -> None:
        self.hosts: list[Host] | None = None if rules.script else list(rules.hosts)
        self.problem = ""
        self._rules, self._say = rules, say
        self._closed = threading.Event()
        self._thread = in_thread(self._repeat) if rules.script else None

    def _repeat(self) -> None:
        last = ""
        while not self.problem:
            try:
                self.hosts, last = hosts.parse_file(self._ask(), self._rules.slots), ""
            except (OSError, ValueError) as error:
                text = f"the host discovery script {self._rules.script!r} failed: {error}"
                if self.hosts is None:
                    self.problem = text
                elif text != last and not self._closed.is_set():
                    self._say(f"{text}\nThe job keeps the hosts that it has.")
                last = text
            if self._closed.wait(_PAUSE_SECONDS):
                return

    def _ask(self) -> str:
        pipe, script = subprocess.PIPE, self._rules.script or ""
        with subprocess.Popen(
            script, shell=True, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
        ) as process:
            for _ in range(int(_SCRIPT_SECONDS * 10)):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    out, err = process.communicate(timeout=0.1)
                    if process.returncode:
                        said = err.decode(errors="replace").strip()[-500:]
                        raise ValueError(f"it exited with status {process.returncode}. {said}".strip())
                    return hosts.decode(out)
                if self._closed.is_set():
                    break
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        raise ValueError(f"it did not finish within {_SCRIPT_SECONDS:g} s.")

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join(2)


class Blacklist:
    """The slots of one host all come back together. Times are arguments."""

    def __init__(self, cooldown: tuple[int, int] | None) -> None:
        self._cooldown = cooldown
        self._failures: Counter[str] = Counter()
        self._until: dict[str, float] = {}
        self._slots: dict[str, set[int | None]] = defaultdict(set)

    def add(self, host: str, slot: int | None, now: float) -> float:
        """Bar one slot, or with None the whole host. Returns for how many seconds."""
        if self._until.get(host, now) <= now:
            self._slots[host].clear()
            self._failures[host] += 1
            self._until[host] = math.inf
            if self._cooldown:
                low, high = self._cooldown
                pause = low * 2 ** min(self._failures[host], 12) + random.SystemRandom().uniform(0, low)
                self._until[host] = now + min(pause, high)
        self._slots[host].add(slot)
        return self._until[host] - now

    def bars(self, place: Place, now: float) -> bool:
        host, slot = place
        return now < self._until.get(host, now) and not self._slots[host].isdisjoint((slot, None))


def choose(
    listed: Iterable[Host], barred: Callable[[Place], bool], taken: Collection[Place], most: int
) -> list[Place]:
    """At most `most` slots, those in use first. A repeated host counts once."""
    slots: dict[str, int] = {}
    for host in listed:
        slots[host.name] = max(host.slots, slots.get(host.name, 0))
    places = [(name, slot) for name, count in slots.items() for slot in range(count)]
    return sorted((place for place in places if not barred(place)), key=lambda at: at not in taken)[:most]
