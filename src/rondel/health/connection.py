"""JSON messages, requests and heartbeats, between ranks, monitors and the launcher."""

import contextlib
import itertools
import json
import math
from collections.abc import Callable
from typing import Any

from rondel.net import wire
from rondel.system.processes import in_thread


class Connection:
    """A message is a verb and its arguments, with which the thread that receives it calls `handle`.

    A request is a message whose sender gets what `handle` returns. That may take long, so it has a thread of
    its own, unless `inline` is set. Two verbs are built in: beat does nothing, and bye ends the connection.
    """

    def __init__(
        self, channel: wire.Channel | wire.PipeChannel, handle: Callable[..., object], inline: bool = False
    ) -> None:
        self.channel, self._handle, self._inline = channel, handle, inline
        self.silence, self.timeout = 0.0, math.inf  # seconds since the last message, and their limit
        self.said_bye = False
        self._numbers = itertools.count()
        self._requests: dict[int, Callable[[Any], object]] = {}

    def send(self, *message: Any) -> None:
        with contextlib.suppress(OSError):  # the thread that receives finds out too
            self.channel.send(json.dumps(message).encode())

    def ask(self, on_reply: Callable[[Any], object], *request: Any) -> None:
        """An empty request gets None, once the peer has handled all earlier messages."""
        self._requests[number := next(self._numbers)] = on_reply
        self.send("request", number, *request)

    def _answer(self, number: int, request: list[Any]) -> None:
        self.send("reply", number, self._handle(*request) if request else None)

    def receive(self, seconds: float | None) -> bool:
        """Handle the next message, if it comes within `seconds`. Returns whether the connection lasts.

        Silence is summed from these waits and not read from a clock, so a suspension counts as one of them.
        """
        try:
            data = self.channel.receive(seconds)
        except OSError:
            return False
        self.silence = 0 if data else self.silence + (seconds or 0)
        match data and json.loads(data):
            case ["bye"]:
                self.said_bye = True
            case ["request", number, *request] if self._inline:
                self._answer(number, request)
            case ["request", number, *request]:
                in_thread(self._answer, number, request)
            case ["reply", number, value]:
                self._requests.pop(number)(value)
            case [verb, *arguments] if verb != "beat":
                self._handle(verb, *arguments)
        return self.silence < self.timeout and not self.said_bye

    def serve(self, beat_seconds: float | None) -> None:
        while self.receive(beat_seconds):
            pass
