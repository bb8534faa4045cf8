"""JSON messages and heartbeats, between ranks, monitors and the launcher."""

import contextlib
import json
import math
from collections.abc import Iterator
from typing import Any

from rondel.net import wire


class Connection:
    """A message is a list: a verb, then its arguments."""

    def __init__(self, channel: wire.Channel | wire.PipeChannel, timeout: float = math.inf) -> None:
        self.channel, self.timeout = channel, timeout
        self.silence = 0.0  # seconds since the last message

    def send(self, *message: Any) -> None:
        with contextlib.suppress(OSError):  # the thread that reads finds out too
            self.channel.send(json.dumps(message).encode())

    def messages(self, beat_seconds: float | None = None) -> Iterator[list[Any]]:
        """Until the peer has closed the connection, or has been silent for `timeout`.

        Silence is counted in missed heartbeats and not read from a clock, so a suspension counts as one.
        """
        with contextlib.suppress(OSError):
            while self.silence < self.timeout:
                if message := self.channel.receive(beat_seconds):
                    self.silence = 0
                    yield json.loads(message)
                else:
                    self.silence += beat_seconds or 0
