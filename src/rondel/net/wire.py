"""Connections that carry whole messages, each after its length: over TCP, a Unix socket or two pipes.

With `dial` and `Listener`, both ends prove that they know the job's secret before either reads a message.
With `dial_unix` and `UnixListener`, each asks the kernel whether the other belongs to the same user.
Nothing is encrypted.
"""

import array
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
from collections import deque
from collections.abc import Callable, Sequence

UNIX = "\0"  # starts the address of an abstract Unix socket, which needs no port
MAX_MESSAGE = 1 << 30
AT_ONCE = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)  # the flags of a send that must not block
MAX_DESCRIPTORS = 253  # with one message: Linux's SCM_MAX_FD
_READ_BYTES = 1 << 16
_FD_BYTES = socket.CMSG_SPACE(4 * MAX_DESCRIPTORS)
_TRUNCATED = int(socket.MSG_CTRUNC)  # `&` on an enum takes longer than the read itself
_HANDSHAKE_SECONDS = 20
_LENGTH = struct.Struct("!I")
_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_inherited() -> None:
    # A forked loader worker that kept these open would hide its rank's death from the peers.
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_inherited)


def frame(message: bytes) -> bytes:
    return _LENGTH.pack(len(message)) + message


def ready(descriptor: int, event: int, seconds: float) -> bool:
    """Wait for a poll event. select.select would refuse a descriptor over 1,023."""
    poll = select.poll()
    poll.register(descriptor, event)
    return bool(poll.poll(max(0, seconds) * 1000))


class _Framed:
    """Any thread may send; one at a time may receive. A closed peer is a ConnectionError."""

    def __init__(self, fileno: Callable[[], int]) -> None:
        self.fileno = fileno  # gives the descriptor to wait on for messages, or -1 once that is closed
        self._buffer = bytearray()
        self._sending = threading.Lock()

    def _read(self) -> bytes:
        return os.read(self.fileno(), _READ_BYTES)

    def _take(self) -> bytes | None:
        buffer = self._buffer
        if len(buffer) < _LENGTH.size:
            return None
        if (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]) > MAX_MESSAGE:
            raise ConnectionError(f"a message of {end} bytes is over the limit of {MAX_MESSAGE}")
        if len(buffer) < end:
            return None
        message = bytes(buffer[_LENGTH.size : end])
        del buffer[:end]
        return message

    def receive(self, timeout: float | None = None) -> bytes | None:
        """The next message, or None if it is not whole after `timeout`."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while (message := self._take()) is None:
            if (descriptor := self.fileno()) < 0:
                raise ConnectionError("the connection is closed")
            if deadline is not None and not ready(descriptor, select.POLLIN, deadline - time.monotonic()):
                return None
            if not (data := self._read()):
                raise ConnectionError("the peer closed the connection")
            self._buffer += data
        return message


class Channel(_Framed):
    """Over a connected socket, which it owns."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock.fileno)
        self.socket = sock
        # Those that the peer has passed, in order. Each is here once its message has been received.
        self.descriptors: deque[int] = deque()
        sock.settimeout(None)
        _sockets.add(sock)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, message: bytes, descriptors: Sequence[int] = ()) -> None:
        """A Unix socket can also pass copies of up to MAX_DESCRIPTORS open `descriptors`."""
        data = frame(message)
        with self._sending:
            if descriptors:
                data = data[socket.send_fds(self.socket, [data], descriptors) :]
            if data:
                self.socket.sendall(data)

    def send_last(self, message: bytes, descriptors: Sequence[int] = ()) -> None:
        with contextlib.closing(self):
            self.send(message, descriptors)

    def receive_ready(self) -> list[bytes]:
        """Read once, as after a poll, and return the messages that are whole. It takes no descriptors."""
        if not (data := self.socket.recv(_READ_BYTES)):
            raise ConnectionError("the peer closed the connection")
        if not self._buffer and len(data) == _LENGTH.size + int.from_bytes(data[: _LENGTH.size], "big"):
            return [data[_LENGTH.size :]]
        self._buffer += data
        return [*iter(self._take, None)]

    def _read(self) -> bytes:
        # Not socket.recv_fds, which would drop MSG_CMSG_CLOEXEC.
        data, ancillary, flags, _ = self.socket.recvmsg(_READ_BYTES, _FD_BYTES, socket.MSG_CMSG_CLOEXEC)
        for _, _, numbers in ancillary:
            self.descriptors += array.array("i", numbers)
        if flags & _TRUNCATED:
            raise ConnectionError("too many open files to take those that were passed. Raise `ulimit -n`")
        return data

    def hung_up(self) -> bool:
        """Whether either end has closed. Any thread may ask."""
        return (descriptor := self.fileno()) < 0 or ready(descriptor, select.POLLRDHUP, 0)

    def close(self) -> None:
        """Also closes the descriptors that nobody has taken out."""
        _close(self.socket)
        while self.descriptors:
            os.close(self.descriptors.pop())


class PipeChannel(_Framed):
    """Over a process's stdin and stdout, directly or through ssh or srun. The caller closes the pipes."""

    def __init__(self, reading: int, writing: int) -> None:
        super().__init__(lambda: reading)
        self._writing = writing

    def send(self, message: bytes) -> None:
        data = memoryview(frame(message + b"\n"))  # srun holds output back until a line ends
        with self._sending:
            while data:
                data = data[os.write(self._writing, data) :]

    def receive(self, timeout: float | None = None) -> bytes | None:
        message = super().receive(timeout)
        return message and message[:-1]


def peer(sock: socket.socket) -> tuple[int, int]:
    """The process and the user at the other end of a Unix socket."""
    return struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[:2]


def allow_connections(count: int) -> None:
    """Raise this process's limit of open files to `count`, as far as it may."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard), hard))


def derive(secret: bytes, purpose: str) -> bytes:
    """A separate secret for each purpose, so that one service's client is not admitted to another."""
    return hmac.digest(secret, b"derive " + purpose.encode(), "sha256")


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


def _check_user(sock: socket.socket) -> Channel:
    if peer(sock)[1] != os.geteuid():
        sock.close()
        raise PermissionError("the socket belongs to another user")
    return Channel(sock)


def dial(
    address: str, port: int, secret: bytes, timeout: float = _HANDSHAKE_SECONDS, reach: float | None = None
) -> Channel:
    """`timeout` limits the handshake. `reach` is a shorter limit for the TCP connect, which is quick even if
    the peer's process is busy."""
    if address.startswith(UNIX):
        sock = _connect_unix(address)
    else:
        sock = socket.create_connection((address, port), reach or timeout)
    return _handshake(sock, secret, b"dial", b"listen", timeout)


def dial_unix(name: str) -> Channel:
    """Connect to a `UnixListener`: ConnectionRefusedError if none, PermissionError if another user's."""
    return _check_user(_connect_unix(UNIX + name))


def _connect_unix(address: str) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(_HANDSHAKE_SECONDS)
    if code := sock.connect_ex(address):
        sock.close()
        raise OSError(code, os.strerror(code))
    return sock


class _Server:
    """Calls `serve` in a new thread with the channel of each peer that passes `admit`. `serve` closes it."""

    def __init__(
        self, sock: socket.socket, admit: Callable[[socket.socket], Channel], serve: Callable[[Channel], None]
    ) -> None:
        def attend(client: socket.socket) -> None:
            with contextlib.suppress(OSError):  # not admitted, or gone
                serve(admit(client))

        def accept() -> None:
            while sock.fileno() >= 0:
                try:
                    client, _ = sock.accept()
                    threading.Thread(target=attend, args=(client,), name="rondel-serve", daemon=True).start()
                except OSError:  # closed; or out of descriptors until an unfinished handshake times out
                    time.sleep(0.05)

        self._socket = sock
        _sockets.add(sock)
        threading.Thread(target=accept, name="rondel-listen", daemon=True).start()

    def close(self) -> None:
        _close(self._socket)


class Listener(_Server):
    """On one address, for peers that know the secret."""

    def __init__(self, address: str, secret: bytes, serve: Callable[[Channel], None], port: int = 0) -> None:
        if address.startswith(UNIX):
            sock = socket.create_server(address, family=socket.AF_UNIX, backlog=4096)
        else:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            sock = socket.create_server((address, port), family=family, backlog=4096)
            port = sock.getsockname()[1]
        self.port = port
        super().__init__(sock, lambda s: _handshake(s, secret, b"listen", b"dial", _HANDSHAKE_SECONDS), serve)


class UnixListener(_Server):
    """On an abstract Unix socket, for this user's processes. It has no file, so a kill leaves nothing."""

    def __init__(self, name: str, serve: Callable[[Channel], None]) -> None:
        sock = socket.create_server(UNIX + name, family=socket.AF_UNIX, backlog=4096)
        super().__init__(sock, _check_user, serve)
