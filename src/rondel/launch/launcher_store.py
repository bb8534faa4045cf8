"""The job's store, with the operations that only the launcher needs. The agents relay all requests."""

from collections.abc import Callable
from typing import Any

from rondel.net.store import Contents


class LauncherStore(Contents):
    def __init__(self, on_change: Callable[[], None]) -> None:
        super().__init__()
        self._on_change = on_change

    def set(self, key: str, value: Any, replace: bool = True) -> None:
        before = self.get([key])
        super().set(key, value, replace)
        if before != {key: value}:
            self._on_change()

    def discard(self, key: str) -> None:
        with self._lock:
            self._values.pop(key, None)

    def abandon(self, prefix: str) -> None:
        """End each `gather` under `prefix`, now and later: one of their ranks has gone."""
        with self._lock:
            self.set(f"{prefix}abandoned", True)
            for topic in self._gatherings:
                if topic.startswith(prefix):
                    self._release(("topic", topic))

    def _abandoned(self, topic: str) -> bool:
        return f"{topic.partition('/')[0]}/abandoned" in self._values
