"""Notices that a rank has died or failed, and spreads the news along a tree of connections of its own."""

import contextlib
import json
import selectors
import threading
from collections.abc import Callable
from typing import Any

from rondel.runtime.tree import Branch


class Health:
    def __init__(self, branch: Branch, on_failure: Callable[[int, str], None]) -> None:
        self._links = dict(branch.links)
        self._on_failure = on_failure
        self._closed = False
        self._thread = threading.Thread(target=self._watch, name="rondel-health", daemon=True)
        self._thread.start()

    def report(self, rank: int, text: str) -> None:
        """Tell all other ranks that `rank` has failed."""
        self._spread(["failed", rank, text])

    def _spread(self, news: list[Any], source: int | None = None) -> None:
        for peer, link in list(self._links.items()):
            if peer != source:
                with contextlib.suppress(OSError):
                    link.send(json.dumps(news).encode())

    def _watch(self) -> None:
        with selectors.DefaultSelector() as selector:
            for peer, link in self._links.items():
                selector.register(link.fileno(), selectors.EVENT_READ, peer)
            while selector.get_map() and not self._closed:
                for key, _ in selector.select(0.2):
                    if not self._listen(key.data):
                        selector.unregister(key.fd)

    def _listen(self, peer: int) -> bool:
        """Returns whether `peer` is still there."""
        try:
            while message := self._links[peer].receive(0):
                news = json.loads(message)
                if news[0] == "bye":
                    return False
                self._spread(news, peer)
                self._on_failure(*news[1:])
        except OSError:
            self._spread(["failed", peer, "has died."], peer)
            self._on_failure(peer, "has died.")
            return False
        return True

    def close(self) -> None:
        self._closed = True
        self._spread(["bye"])
        self._thread.join(5)
        for link in self._links.values():
            link.close()
