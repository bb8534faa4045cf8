"""Which slots an elastic job may use: those that the discovery script lists, less the blacklisted ones."""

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
from rondel.launch.hosts import Host
from rondel.launch.job_spec import Elastic
from rondel.text.decoding import decode
from rondel.text.tables import fold_hosts

Place = tuple[str, int]  # a host's name, and a slot there

_PAUSE_SECONDS = 1.0
_SCRIPT_SECONDS = 60.0


class Discovery:
    """Runs the script once a second. `hosts` is None until it has answered. If its first run fails,
    `problem` says why."""

    def __init__(self, rules: Elastic, say: Callable[[str], None]) -> None:
        self.hosts: list[Host] | None = None if rules.script else list(rules.hosts)
        self.problem = ""
        self._rules, self._say = rules, say
        self._closed = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None
        self._starting = threading.Lock()
        if rules.script:
            threading.Thread(target=self._repeat, name="rondel-discovery", daemon=True).start()

    def _repeat(self) -> None:
        script, said = self._rules.script or "", ""
        while not self.problem:
            news = ""
            try:
                listed = hosts.parse_file(self._run(script), self._rules.slots)
                counts = Counter(host.name for host in listed)
                if repeated := fold_hosts(name for name, count in counts.items() if count > 1):
                    news = f"lists {repeated} more than once, so the slots add up. `| sort -u` drops repeats."
                self.hosts = listed
            except (OSError, ValueError) as error:
                news = f"failed: {error}\nThe job keeps the hosts that it has."
                if self.hosts is None:
                    self.problem = f"the host discovery script {script!r} failed: {error}"
            if news and news != said and not self.problem and not self._closed.is_set():
                self._say(f"the host discovery script {script!r} {news}")
            said = news
            if self._closed.wait(_PAUSE_SECONDS):
                return

    def _run(self, script: str) -> str:
        pipe = subprocess.PIPE
        with self._starting:
            if self._closed.is_set():
                return ""
            self._process = process = subprocess.Popen(
                script, shell=True, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
            )
        with process:
            try:
                out, err = process.communicate(timeout=_SCRIPT_SECONDS)
            except subprocess.TimeoutExpired:
                self._kill()
                raise ValueError(f"it did not finish within {_SCRIPT_SECONDS:g} s.") from None
        if process.returncode:
            said = decode(err).strip()[-500:]
            raise ValueError(f"it exited with status {process.returncode}. {said}".strip())
        return hosts.decode(out)

    def _kill(self) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        with self._starting:
            self._closed.set()
            self._kill()


class Blacklist:
    """Slots that have failed. Those of one host share a cooldown, and come back together."""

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
    """At most `most` slots, those in use first."""
    places = [(host.name, slot) for host in hosts.merge(listed) for slot in range(host.slots)]
    return sorted((place for place in places if not barred(place)), key=lambda at: at not in taken)[:most]
