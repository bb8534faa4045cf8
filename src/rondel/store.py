"""A key-value store of JSON values, through which the ranks of a job find each other."""

import json
import threading
from collections.abc import Sequence
from typing import Any

from rondel import wire


class StoreServer:
    """Lives in the launcher, or in rank 0 where another launcher started the job."""

    def __init__(self, address: str, secret: bytes, port: int = 0) -> None:
        self._values: dict[str, Any] = {}
        self._changed = threading.Condition()
        self._clients: set[wire.Channel] = set()
        self._listener = wire.Listener(address, secret, self._serve, port)
        self.port = self._listener.port

    def set(self, key: str, value: Any, replace: bool = True) -> None:
        with self._changed:
            if replace or key not in self._values:
                self._values[key] = value
                self._changed.notify_all()

    def get(self, keys: Sequence[str], timeout: float = 0) -> dict[str, Any]:
        """Wait until all `keys` are set or `timeout` has passed, and return those that are."""
        with self._changed:
            self._changed.wait_for(lambda: all(key in self._values for key in keys), timeout)
            return {key: self._values[key] for key in keys if key in self._values}

    def answer(self, request: bytes) -> bytes:
        verb, *arguments = json.loads(request)
        reply = self.get(*arguments) if verb == "get" else self.set(*arguments)  # type: ignore[func-returns-value]
        return json.dumps(reply).encode()

    def _serve(self, channel: wire.Channel) -> None:
        self._clients.add(channel)
        try:
            while request := channel.receive():
                channel.send(self.answer(request))
        finally:
            self._clients.discard(channel)
            channel.close()

    def close(self) -> None:
        self._listener.close()
        for channel in list(self._clients):
            channel.close()


class Store:
    """A client, with the server's `set` and `get`. Keys get `prefix` in front. A lost server is an OSError."""

    def __init__(self, channel: wire.Channel, prefix: str = "") -> None:
        self._channel = channel
        self._turn = threading.Lock()
        self.prefix = prefix

    def _ask(self, *request: Any, wait: float = 0) -> Any:
        with self._turn:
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

    def close(self) -> None:
        self._channel.close()
