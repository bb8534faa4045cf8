"""A key-value store of JSON values, through which the ranks of a job find each other."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from rondel.net import wire

_SEND_SECONDS = 10


class StoreServer:
    """Runs in `rondel run`, or in rank 0 under another launcher."""

    def __init__(self, address: str, secret: bytes, port: int = 0) -> None:
        self._values: dict[str, Any] = {}
        self._gatherings: dict[str, tuple[dict[int, Any], threading.Event]] = {}
        # For each client: the key or topic of its last request, and whether the reply has been sent.
        self._replies: dict[wire.Channel, tuple[Any, threading.Event]] = {}
        self._claims: dict[int, tuple[wire.Channel, str]] = {}
        self.conflicts: list[tuple[int, str, str]] = []  # each rank that was claimed twice, and by whom
        self._changed = threading.Condition()
        self._closed = False
        self._secret, self._owner = secret, os.getpid()
        self._listeners: list[wire.Listener] = []
        self.port = self.listen(address, port)

    def listen(self, address: str, port: int = 0) -> int:
        """Accept clients at one more address, and return the port."""
        self._listeners.append(wire.Listener(address, self._secret, self._serve, port))
        return self._listeners[-1].port

    def stop_listening(self) -> None:
        """Go on serving the present clients only."""
        while self._listeners:
            self._listeners.pop().close()

    def set(self, key: str, value: Any, replace: bool = True) -> None:
        with self._changed:
            if replace or key not in self._values:
                self._values[key] = value
                self._changed.notify_all()

    def get(self, keys: Sequence[str], timeout: float = 0) -> dict[str, Any]:
        """Wait until all `keys` are set or `timeout` has passed, and return those that are."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or all(key in self._values for key in keys), timeout)
            return {key: self._values[key] for key in keys if key in self._values}

    def gather(self, topic: str, index: int, count: int, value: Any, timeout: float) -> dict[int, Any]:
        """Add `value`, wait until `count` indices have one or `timeout` has passed, and return all so far."""
        with self._changed:
            values, over = self._gatherings.setdefault(topic, ({}, threading.Event()))
            values[index] = value
            if len(values) == count or self._closed:
                over.set()
        over.wait(timeout)
        with self._changed:
            return dict(values)

    def flush(self, topic: str) -> None:
        """Wait until all replies to a finished `gather` have been sent."""
        for subject, sent in self._replies.copy().values():
            if subject == topic:
                sent.wait(_SEND_SECONDS)

    def answer(self, request: bytes) -> bytes:
        verb, *arguments = json.loads(request)
        verbs: dict[str, Callable[..., Any]] = {"get": self.get, "set": self.set, "gather": self.gather}
        return json.dumps(verbs[verb](*arguments)).encode()

    def _claim(self, channel: wire.Channel, rank: int, name: str) -> bytes:
        with self._changed:
            first_channel, first_name = self._claims.get(rank, (None, ""))
            if first_channel and not first_channel.hung_up():
                self.conflicts.append((rank, first_name, name))
                return json.dumps(first_name).encode()
            self._claims[rank] = channel, name
            return b"null"

    def _serve(self, channel: wire.Channel) -> None:
        with contextlib.closing(channel):
            while not self._closed and (request := channel.receive()):
                verb, *arguments = json.loads(request)
                self._replies[channel] = arguments[0], (sent := threading.Event())
                try:
                    reply = self._claim(channel, *arguments) if verb == "claim" else self.answer(request)
                    channel.send(reply)
                finally:
                    sent.set()

    def close(self) -> None:
        """Waiting clients get a partial result, so that they too can name the missing ranks."""
        if os.getpid() != self._owner:  # a forked child has neither the threads nor the sockets
            return
        self.stop_listening()
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            for _, over in self._gatherings.values():
                over.set()
        deadline = time.monotonic() + _SEND_SECONDS
        for channel, (_, sent) in self._replies.copy().items():
            sent.wait(deadline - time.monotonic())
            channel.close()


class Store:
    """A client, with the server's operations. Keys get `prefix` in front. A lost server is an OSError."""

    def __init__(self, channel: wire.Channel, prefix: str = "") -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self.prefix = prefix

    def _ask(self, *request: Any, wait: float = 0) -> Any:
        with self._lock:
            self._channel.send(json.dumps(request).encode())
            reply = None
            try:
                reply = self._channel.receive(wait + 30)
            finally:
                if reply is None:  # a late reply would answer the next request
                    self._channel.close()
        if reply is None:
            raise TimeoutError("the job's store does not answer")
        return json.loads(reply)

    def set(self, key: str, value: Any, replace: bool = True) -> None:
        self._ask("set", self.prefix + key, value, replace)

    def get(self, keys: Sequence[str], timeout: float = 0) -> dict[str, Any]:
        found = self._ask("get", [self.prefix + key for key in keys], timeout, wait=timeout)
        return {key.removeprefix(self.prefix): value for key, value in found.items()}

    def gather(self, topic: str, index: int, count: int, value: Any, timeout: float) -> dict[int, Any]:
        found = self._ask("gather", self.prefix + topic, index, count, value, timeout, wait=timeout)
        return {int(index): value for index, value in found.items()}

    def claim(self, rank: int, name: str) -> str | None:
        """Hold `rank` for as long as this connection lasts. If another client holds it, returns its name."""
        holder: str | None = self._ask("claim", rank, name)
        return holder

    def close(self) -> None:
        self._channel.close()
