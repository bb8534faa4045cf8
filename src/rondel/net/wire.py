"""Authenticated TCP connections that carry whole messages.

Both ends prove that they know the job's secret before either reads a message. Nothing is encrypted.
"""

import contextlib
import hmac
import os
import resource
import select
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable

MAX_MESSAGE = 1 << 30
_HANDSHAKE_SECONDS = 20
_LENGTH = struct.Struct("!I")
_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_inherited() -> None:
    # A forked loader worker that kept these open would hide its rank's death from the peers.
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_inherited)


class Channel:
    """One connection. Any thread may send; one at a time may receive. A closed peer is a ConnectionError."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._buffer = bytearray()
        self._sending = threading.Lock()
        sock.settimeout(None)
        _sockets.add(sock)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: bytes) -> None:
        with self._sending:
            self.socket.sendall(frame(message))

    def receive(self, timeout: float | None = None) -> bytes | None:
        """The next message, or None if it is not whole after `timeout`. Call with 0 until None after a
        selector reports the channel: one read may bring several."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            if len(self._buffer) >= _LENGTH.size:
                end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
                if end > MAX_MESSAGE:
                    raise ConnectionError(f"a message of {end} bytes is over the limit of {MAX_MESSAGE}")
                if len(self._buffer) >= end:
                    message = bytes(self._buffer[_LENGTH.size : end])
                    del self._buffer[:end]
                    return message
            if self.fileno() < 0:
                raise ConnectionError("the connection is closed")
            if deadline is not None:
                poll = select.poll()
                poll.register(self.socket, select.POLLIN)
                if not poll.poll(max(0, deadline - time.monotonic()) * 1000):
                    return None
            data = self.socket.recv(1 << 16)
            if not data:
                raise ConnectionError("the peer closed the connection")
            self._buffer += data

    def close(self) -> None:
        _close(self.socket)


def peer(sock: socket.socket) -> tuple[int, int]:
    """The process and the user at the other end of a Unix socket."""
    return struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[:2]


def same_user(sock: socket.socket) -> bool:
    return peer(sock)[1] == os.geteuid()


def allow_connections(count: int) -> None:
    """Raise this process's limit of open files to `count`, as far as it may."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard), hard))


def frame(message: bytes) -> bytes:
    return _LENGTH.pack(len(message)) + message


def _close(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)  # wakes a thread that is blocked on it
    sock.close()


def _handshake(sock: socket.socket, secret: bytes, me: bytes, other: bytes, timeout: float) -> Channel:
    def read() -> bytes:
        data = b""
        while len(data) < 32 and (more := sock.recv(32 - len(data))):
            data += more
        return data

    _sockets.add(sock)
    try:
        sock.settimeout(timeout)
        challenge = os.urandom(32)
        sock.sendall(challenge)
        sock.sendall(hmac.digest(secret, me + read(), "sha256"))
        if not hmac.compare_digest(read(), hmac.digest(secret, other + challenge, "sha256")):
            raise ConnectionError("the peer does not belong to this job")
    except BaseException:
        sock.close()
        raise
    return Channel(sock)


def dial(
    address: str, port: int, secret: bytes, timeout: float = _HANDSHAKE_SECONDS, reach: float | None = None
) -> Channel:
    """`reach` is a shorter limit for connecting, which the peer's kernel does however busy the peer is."""
    sock = socket.create_connection((address, port), reach or timeout)
    return _handshake(sock, secret, b"dial", b"listen", timeout)


def derive(secret: bytes, purpose: str) -> bytes:
    """A secret of its own, so that a peer that dials for one purpose is not admitted to another."""
    return hmac.digest(secret, b"derive " + purpose.encode(), "sha256")


class Listener:
    """Accepts on one address, and calls `serve` in a new thread for each peer that knows the secret."""

    def __init__(self, address: str, secret: bytes, serve: Callable[[Channel], None], port: int = 0) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._socket = socket.create_server((address, port), family=family, backlog=4096)
        _sockets.add(self._socket)
        self.port: int = self._socket.getsockname()[1]
        threading.Thread(target=self._accept, args=(secret, serve), name="rondel-listen", daemon=True).start()

    def _accept(self, secret: bytes, serve: Callable[[Channel], None]) -> None:
        def admit(sock: socket.socket) -> None:
            with contextlib.suppress(OSError):  # a stranger, or a peer that has gone
                serve(_handshake(sock, secret, b"listen", b"dial", _HANDSHAKE_SECONDS))

        while self._socket.fileno() >= 0:
            try:
                threading.Thread(target=admit, args=(self._socket.accept()[0],), daemon=True).start()
            except OSError:  # closed; or out of descriptors until a silent stranger's time is up
                time.sleep(0.05)

    def close(self) -> None:
        _close(self._socket)
