"""The job's store, with the operations that only the launcher needs."""

from collections.abc import Callable
from typing import Any

from rondel.net.store import StoreServer


class LauncherStore(StoreServer):
    def __init__(self, secret: bytes, on_change: Callable[[], None]) -> None:
        super().__init__("127.0.0.1", secret)
        self.stop_listening()  # the agents relay all requests
        self._on_change = on_change

    def set(self, key: str, value: Any, replace: bool = True) -> None:
        before = self.get([key])
        super().set(key, value, replace)
        if before != {key: value}:
            self._on_change()

    def discard(self, key: str) -> None:
        with self._changed:
            self._values.pop(key, None)

    def abandon(self, prefix: str) -> None:
        """End each `gather` under `prefix`, now and later: one of their ranks has gone."""
        with self._changed:
            self.set(f"{prefix}abandoned", True)
            for topic, (_, over) in self._gatherings.items():
                if topic.startswith(prefix):
                    over.set()

    def gather(self, topic: str, index: int, count: int, value: Any, timeout: float) -> dict[int, Any]:
        with self._changed:
            super().gather(topic, index, count, value, 0)  # so that `abandon` finds it
            abandoned = f"{topic.partition('/')[0]}/abandoned" in self._values
        return super().gather(topic, index, count, value, 0 if abandoned else timeout)
