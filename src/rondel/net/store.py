"""A key-value store of JSON values, through which the ranks of a job find each other.

A request is a JSON list, and gets one reply. Where it has a timeout, it gets what there is by then.

    set KEY VALUE REPLACE
    get KEYS TIMEOUT                                 the values, once all are set
    gather TOPIC INDEX COUNT VALUE WANTED TIMEOUT    a summary of the values, once COUNT indices have one
    claim RANK NAME                                  null, or the name of a client that holds the rank
"""

import contextlib
import json
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rondel.net import summary, wire

_Subject = tuple[str, str]  # "key" or "topic", and its name


def _encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


class _Gathering:
    """What all replies have in common is worked out once."""

    def __init__(self) -> None:
        self.values: dict[int, Any] = {}
        self._whole = b""
        self._arrived: list[list[int]] = []

    def add(self, index: int, value: Any) -> None:
        if index not in self.values or self.values[index] != value:
            self.values[index], self._whole, self._arrived = value, b"", []

    def reply(self, wanted: Sequence[int] | None) -> bytes:
        if wanted is None:
            self._whole = self._whole or _encode(summary.pack(self.values))
            return self._whole
        self._arrived = self._arrived or summary.ranges(self.values)
        chosen = {index: self.values[index] for index in wanted if index in self.values}
        return _encode([(None, self._arrived), *summary.pack(chosen)])


@dataclass(eq=False)
class Request:
    send: Callable[[bytes], object] | None  # None once it has its reply
    reply: Callable[[], bytes] = lambda: b"null"
    timeout: float = 0
    awaited: set[_Subject] = field(default_factory=set)


class Contents:
    """The values, and the requests that wait for more. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # also held while replies are sent
        self._values: dict[str, Any] = {}
        self._gatherings: dict[str, _Gathering] = {}
        self._waiting: dict[_Subject, set[Request]] = {}
        self._closed = False

    def set(self, key: str, value: Any, replace: bool = True) -> None:
        with self._lock:
            if replace or key not in self._values:
                self._values[key] = value
                self._release(("key", key))

    def get(self, keys: Sequence[str]) -> dict[str, Any]:
        with self._lock:
            return {key: self._values[key] for key in keys if key in self._values}

    def submit(self, message: list[Any], send: Callable[[bytes], object]) -> Request:
        """`send` gets the reply, now or later. The caller must `finish` the request after its timeout."""
        with self._lock:
            request = Request(send)
            match message:
                case ["set", key, value, replace]:
                    self.set(key, value, replace)
                case ["get", keys, timeout]:
                    request.reply, request.timeout = lambda: _encode(self.get(keys)), timeout
                    request.awaited = {("key", key) for key in keys if key not in self._values}
                case ["gather", topic, index, count, value, wanted, timeout]:
                    gathering = self._gatherings.setdefault(topic, _Gathering())
                    gathering.add(index, value)
                    request.reply, request.timeout = partial(gathering.reply, wanted), timeout
                    if len(gathering.values) >= count:
                        self._release(("topic", topic))
                    elif not self._abandoned(topic):
                        request.awaited = {("topic", topic)}
                case _:
                    raise ValueError(f"the store has no request like {message!r:.80}")
            for subject in request.awaited:
                self._waiting.setdefault(subject, set()).add(request)
            if self._closed or not request.awaited or not request.timeout:
                self.finish(request)
            return request

    def finish(self, request: Request) -> None:
        """Reply with what there is, unless that has been done."""
        with self._lock:
            send, request.send = request.send, None
            if send:
                for subject in request.awaited:
                    self._waiting[subject].remove(request)
                    if not self._waiting[subject]:
                        del self._waiting[subject]
                send(request.reply())

    def answer(self, message: bytes) -> bytes:
        """`submit`, and wait for the reply."""
        replies = queue.SimpleQueue[bytes]()
        request = self.submit(json.loads(message), replies.put)
        with contextlib.suppress(queue.Empty):
            return replies.get(timeout=request.timeout)
        self.finish(request)
        return replies.get()

    def close(self) -> None:
        """Waiting clients get a partial result, so that they too can name the missing ranks."""
        with self._lock:
            self._closed = True
            for subject in list(self._waiting):
                self._release(subject)

    def _abandoned(self, topic: str) -> bool:
        return False

    def _release(self, subject: _Subject) -> None:
        for request in self._waiting.pop(subject, ()):
            request.awaited.remove(subject)
            if not request.awaited:
                self.finish(request)


class Store:
    """A client. Keys get `prefix` in front. A lost server is an OSError."""

    def __init__(self, channel: wire.Channel, prefix: str = "") -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self.prefix = prefix

    def _ask(self, *request: Any, wait: float = 0) -> Any:
        with self._lock:
            self._channel.send(_encode(request))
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
        """Wait until all `keys` are set or `timeout` has passed, and return those that are."""
        found = self._ask("get", [self.prefix + key for key in keys], timeout, wait=timeout)
        return {key.removeprefix(self.prefix): value for key, value in found.items()}

    def gather(
        self, topic: str, index: int, count: int, value: Any, timeout: float, wanted: list[int] | None = None
    ) -> dict[int, Any]:
        """Add `value`, wait until `count` indices have one or `timeout` has passed, and return all so far.

        Equal values travel once. With `wanted`, only those of these indices travel, and the others are None.
        """
        request = "gather", self.prefix + topic, index, count, value, wanted, timeout
        return summary.unpack(self._ask(*request, wait=timeout))

    def claim(self, rank: int, name: str) -> str | None:
        """Hold `rank` for as long as this connection lasts. If another client holds it, returns its name."""
        holder: str | None = self._ask("claim", rank, name)
        return holder

    def close(self) -> None:
        self._channel.close()
