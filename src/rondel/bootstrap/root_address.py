"""Connects every rank to a store in rank 0, where the launcher brings no store of rondel's."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from rondel import settings
from rondel.bootstrap.placement import Placement
from rondel.bootstrap.publishers import Publisher
from rondel.errors import StartError
from rondel.net import wire
from rondel.net.store import Store
from rondel.net.store_server import StoreServer
from rondel.system import network
from rondel.text.messages import say

WARNING_SECONDS = 30  # before a rank says whom it is waiting for
_VERSION = "rondel3"
_MAX_ADDRESSES = 8  # a line of PMI holds 1,024 bytes


def serve(
    place: Placement, publishers: list[Publisher], listening: ExitStack, on_failure: ExitStack
) -> tuple[StoreServer, Store, bytes, str]:
    """Rank 0's side: the server, a client, the secret, and where it listens, in words. It listens, and its
    addresses are published, until `listening` is closed."""
    if publishers and place.launcher == "env":  # numbered by hand, so another job's rank 0 may be here
        with suppress(OSError):
            _join(place, publishers[0].lookup(), 1, {})
    token = os.urandom(32)
    secret = _secret(token)
    server = StoreServer("127.0.0.1", secret)
    on_failure.callback(server.close)
    listening.callback(server.stop_listening)
    store = _claim(place, wire.dial("127.0.0.1", server.port, secret))
    if not publishers:
        return server, store, secret, ""
    wire.allow_connections(1024 + 4 * place.size)  # the store's, and the transports' as well
    ports: dict[str, int] = {}
    if place.local_size != place.size:
        present = network.interfaces()
        # If no interface has the given names, the ranks still connect, so that all of them can say so.
        for each in network.usable(present, settings.interfaces()) or network.usable(present):
            with suppress(OSError):  # an IPv6 address that is still tentative
                if len(ports) < _MAX_ADDRESSES:
                    ports[each.address] = server.listen(each.address)
    fields = [_VERSION, str(place.size), token.hex(), network.machine(), str(server.port)]
    line = ",".join(fields + [f"{address}/{port}" for address, port in ports.items()])
    how = listening.enter_context(_published(line, publishers))
    where = ", ".join(map(_endpoint, ports, ports.values())) or "loopback"
    return server, store, secret, f"Rank 0 listened on {where}, and made that known through {how}."


def connect(place: Placement, publishers: list[Publisher]) -> tuple[Store, bytes]:
    """The other ranks' side: a client of the store, and the secret."""
    began, waited, limit, warned = time.monotonic(), 0.0, settings.start_timeout(), False
    looked: dict[str, str] = {}
    dialled: dict[str, str] = {}
    while True:
        for publisher in publishers:
            try:
                looked[publisher.where] = "nothing there"
                # Short timeouts at first, so that a network that drops packets does not delay the next.
                if joined := _join(place, publisher.lookup(), min(1 + waited / 2, 8), dialled):
                    return joined
            except OSError as error:
                looked[publisher.where] = error.strerror or str(error)
        waited = time.monotonic() - began
        problem = "cannot reach rank 0" if dialled else "has no word from rank 0"
        report = f"rank {place.rank} on {socket.gethostname()} {problem} after {waited:.0f} s. Tried:"
        report += "".join(f"\n  {what}: {why}" for what, why in (dialled or looked).items())
        if waited >= limit:
            fix = "Check the firewall and --network-interface" if dialled else "Call init() on every rank"
            raise StartError(f"{report}\n{fix}, or allow more time with HOROVOD_START_TIMEOUT.")
        if waited > WARNING_SECONDS and not warned and (dialled or place.rank == 1):
            say(report)
            warned = True
        time.sleep(min(0.005 + waited / 20, 0.5))


def conflict(rank: int, first: str, second: str) -> str:
    return (
        f"two processes claim rank {rank}: {first} and {second}.\n"
        "Give each process its own RANK, and each job its own MASTER_PORT or RONDEL_SECRET."
    )


def _claim(place: Placement, channel: wire.Channel) -> Store:
    store, me = Store(channel), f"pid {os.getpid()} on {socket.gethostname()}"
    if holder := store.claim(place.rank, me):
        store.close()
        raise StartError(conflict(place.rank, holder, me))
    return store


def _join(
    place: Placement, line: str | None, timeout: float, failures: dict[str, str]
) -> tuple[Store, bytes] | None:
    """Connect to the first address in a published `line` that answers. `failures` gets why others did not."""
    if not line:
        return None
    version, *fields = line.split(",")
    if version != _VERSION:
        raise StartError("rank 0 runs another version of rondel. Install the same on every host.")
    size, token, machine, loopback_port, *endpoints = fields
    secret = _secret(bytes.fromhex(token))
    if machine == network.machine():
        endpoints = [f"127.0.0.1/{loopback_port}"]
    failures.clear()
    if not endpoints:
        failures["rank 0"] = "it has no address but loopback"
    for address, port in (each.split("/") for each in endpoints):
        try:
            channel = wire.dial(address, int(port), secret, reach=timeout)
        except OSError as error:
            failures[_endpoint(address, int(port))] = error.strerror or str(error)
            continue
        if int(size) != place.size:  # only now, since a line from before a restart may have another size
            channel.close()
            raise StartError(
                f"rank {place.rank} is one of {place.size} ranks, but has found the rank 0 of {size}.\n"
                "Give all ranks one WORLD_SIZE, and each job its own MASTER_PORT."
            )
        return _claim(place, channel), secret
    return None


@contextmanager
def _published(line: str, publishers: list[Publisher]) -> Iterator[str]:
    failures = ""
    for publisher in publishers:
        try:
            unpublish = publisher.publish(line)
        except OSError as error:
            failures += f"\n  {publisher.where}: {error}"
            continue
        try:
            if failures:
                say(f"the ranks find each other through {publisher.where}. Tried first:{failures}")
            yield publisher.where
        finally:
            with suppress(OSError):  # a line that stays is harmless once rank 0 stops listening
                unpublish()
        return
    raise StartError(
        f"rank 0 cannot tell the others its address. Tried:{failures}\nStart the job with `rondel run`."
    )


def _secret(token: bytes) -> bytes:
    # Anyone on the network can read torch's store. With RONDEL_SECRET set, that is not enough to join.
    return wire.derive(token, settings.secret())


def _endpoint(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
