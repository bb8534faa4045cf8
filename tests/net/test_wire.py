import contextlib
import os
import queue
import subprocess
import sys

import pytest

from rondel.net import wire

MESSAGES = [b"", b"\n", bytes(range(256)), b"\n\0" * 200_000]
ECHO = """if True:
    from rondel.net import wire
    channel = wire.PipeChannel(0, 1)
    while (message := channel.receive()) != b"bye":
        channel.send(message)
"""


def test_pipes_carry_any_bytes():
    with subprocess.Popen(
        [sys.executable, "-c", ECHO], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        channel = wire.PipeChannel(child.stdout.fileno(), child.stdin.fileno())
        assert channel.receive(0) is None
        for message in MESSAGES:
            channel.send(message)
            assert channel.receive(30) == message
        channel.send(b"bye")
        with pytest.raises(ConnectionError):
            channel.receive()


@pytest.fixture
def served():
    name, channels = f"rondel-test-{os.urandom(8).hex()}", queue.SimpleQueue()
    with contextlib.closing(wire.UnixListener(name, channels.put)):
        yield name, channels
    with pytest.raises(ConnectionRefusedError):
        wire.dial_unix(name)


def test_a_unix_socket_passes_descriptors_with_their_messages(served):
    name, channels = served
    with contextlib.closing(wire.dial_unix(name)) as ours, contextlib.closing(channels.get()) as theirs:
        reading, writing = os.pipe()
        ours.send(b"plain")
        ours.send(b"both ends", [reading, writing])
        ours.send(b"many", [reading] * wire.MAX_DESCRIPTORS)
        os.close(reading)
        os.close(writing)
        assert [theirs.receive(30) for _ in range(3)] == [b"plain", b"both ends", b"many"]
        assert len(theirs.descriptors) == 2 + wire.MAX_DESCRIPTORS
        assert not any(map(os.get_inheritable, theirs.descriptors))
        os.write(theirs.descriptors[1], b"through")
        assert os.read(theirs.descriptors[0], 99) == b"through"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_unix_socket_is_for_one_user_at_both_ends(served):
    script = """if True:
        import os, socket, sys
        from rondel.net import wire
        os.seteuid(65534)
        try:
            wire.dial_unix(sys.argv[1])
        except PermissionError:
            sock = socket.socket(socket.AF_UNIX)
            sock.connect("\\0" + sys.argv[1])
            print(sock.recv(1))
    """
    name, channels = served
    assert subprocess.check_output([sys.executable, "-c", script, name], timeout=30) == b"b''\n"
    assert channels.empty()
