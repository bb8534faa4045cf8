"""Enforces the groups' timeouts from a thread, so that they cost a call nothing."""

import threading
import time
from collections.abc import Iterator

from rondel.runtime import reports
from rondel.runtime.engine import Engine
from rondel.runtime.matcher import Request
from rondel.text.tables import who

_SECONDS = 0.2


def expire(engine: Engine, limit: float, what: str) -> None:
    """Calls match by order, so after one is given up no later one can be trusted, on any rank."""
    engine.fail(
        engine.rank,
        f"timed out after {limit:g} s in {what}. "
        "To wait longer, pass a larger timeout to init_process_group or new_group.",
    )


class Timeouts:
    def __init__(self, engine: Engine) -> None:
        self.limits: dict[str, float] = {}  # by the space of each group
        self._engine, self._closed = engine, threading.Event()
        threading.Thread(target=self._watch, name="rondel-timeouts", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _timed(self) -> Iterator[tuple[Request, float]]:
        for (_, space, _), queues in self._engine.matcher.open.items():
            group, _, route = space.partition(" ")
            for request in queues.get(self._engine.rank, ()):
                # As on Gloo, an isend or irecv has no limit until it is waited for.
                if (limit := self.limits.get(group)) and (request.line or not route):
                    yield request, (request.spec[0] == "barrier" and request.note) or limit

    def _watch(self) -> None:
        engine = self._engine
        since: dict[Request, float] = {}
        while not self._closed.wait(_SECONDS) and not engine.failure:
            if engine.quiet:
                since.clear()
                continue
            with engine.lock:
                now, limits = time.monotonic(), dict(self._timed())
                since = {request: since.get(request, now) for request in limits}
                for request, limit in limits.items():
                    if now - since[request] >= limit:
                        title, line = reports.title(request.key, request.spec), request.token.line
                        missing = who(engine.matcher.missing(engine.rank, request), engine.hosts)
                        expire(engine, limit, f"{title} at {line}, waiting for {missing}")
