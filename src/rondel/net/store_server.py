"""Serves the store from rank 0, under a launcher that brings none. One thread serves all clients."""

import contextlib
import heapq
import json
import os
import select
import socket
import threading
import time
from functools import partial

from rondel.net import wire
from rondel.net.store import Contents, Request

_SEND_SECONDS = 10  # after which a client that does not read its reply is dropped


class StoreServer(Contents):
    def __init__(self, address: str, secret: bytes, port: int = 0) -> None:
        super().__init__()
        self.conflicts: list[tuple[int, str, str]] = []  # each rank that was claimed twice, and by whom
        self._claims: dict[int, tuple[wire.Channel, str]] = {}
        self._secret, self._owner = secret, os.getpid()
        self._listeners: list[wire.Listener] = []
        self._clients: dict[int, wire.Channel] = {}  # by descriptor
        self._deadlines: list[tuple[float, int, Request]] = []  # a heap
        self._poll = select.epoll()
        self._waker, woken = map(wire.Channel, socket.socketpair())
        self._admit(woken)
        self.port = self.listen(address, port)
        self._thread = threading.Thread(target=self._serve, name="rondel-store", daemon=True)
        self._thread.start()

    def listen(self, address: str, port: int = 0) -> int:
        """Accept clients at one more address, and return the port."""
        self._listeners.append(wire.Listener(address, self._secret, self._admit, port))
        return self._listeners[-1].port

    def stop_listening(self) -> None:
        """Go on serving the present clients only."""
        while self._listeners:
            self._listeners.pop().close()

    def flush(self) -> None:
        """After one reply to a `gather`, wait until all have been sent."""
        with self._lock:
            pass

    def close(self) -> None:
        if os.getpid() == self._owner:  # a forked child has neither the thread nor the sockets
            self.stop_listening()
            super().close()
            self._waker.close()
            self._thread.join(_SEND_SECONDS)

    def _admit(self, channel: wire.Channel) -> None:
        with self._lock:
            if self._closed:
                return channel.close()
            channel.socket.settimeout(_SEND_SECONDS)
            self._clients[channel.fileno()] = channel
            self._poll.register(channel.fileno(), select.EPOLLIN)

    def _serve(self) -> None:
        deadlines = self._deadlines
        while not self._closed:
            pause = max(0, deadlines[0][0] - time.monotonic()) if deadlines else None
            for descriptor, _ in self._poll.poll(pause):
                self._read(descriptor)
            while deadlines and (deadlines[0][0] <= time.monotonic() or not deadlines[0][2].send):
                self.finish(heapq.heappop(deadlines)[2])
        with self._lock, self._poll:
            for channel in self._clients.values():
                channel.close()

    def _read(self, descriptor: int) -> None:
        channel = self._clients[descriptor]
        try:
            for message in map(json.loads, channel.receive_ready()):
                if message[0] == "claim":
                    channel.send(json.dumps(self._claim(channel, *message[1:])).encode())
                elif (request := self.submit(message, partial(_send, channel))).send:
                    deadline = time.monotonic() + request.timeout
                    heapq.heappush(self._deadlines, (deadline, id(request), request))
        except (OSError, ValueError, TypeError, LookupError):  # it has gone, or its request is malformed
            with self._lock:
                self._poll.unregister(descriptor)
                self._clients.pop(descriptor).close()

    def _claim(self, channel: wire.Channel, rank: int, name: str) -> str | None:
        first_channel, first_name = self._claims.get(rank, (None, ""))
        if first_channel and not first_channel.hung_up():
            self.conflicts.append((rank, first_name, name))
            return first_name
        self._claims[rank] = channel, name
        return None


def _send(channel: wire.Channel, reply: bytes) -> None:
    try:
        channel.send(reply)
    except OSError:
        with contextlib.suppress(OSError):
            channel.socket.shutdown(socket.SHUT_RDWR)  # reading it next drops the client
