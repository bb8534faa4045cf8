"""Connects every rank to a store in rank 0, where the launcher brings no store of rondel's."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator

from rondel import settings
from rondel.bootstrap.placement import Placement
from rondel.bootstrap.publishers import Publisher
from rondel.errors import StartError
from rondel.net import wire
from rondel.net.store import StoreServer
from rondel.system import network
from rondel.text.messages import say

PATIENCE = 30  # seconds of waiting before a rank says for whom
_VERSION = "rondel1"
_MAX_ADDRESSES = 8  # a line of PMI holds 1,024 bytes


@contextlib.contextmanager
def invite(place: Placement, couriers: list[Publisher]) -> Iterator[tuple[StoreServer, bytes, str]]:
    """Rank 0's side: the server, the secret, and what was done in words. It listens until the block ends."""
    wire.allow_connections(1024 + 4 * place.size)  # the store's, and the transports' as well
    token = os.urandom(32)
    secret = _secret(token)
    server = StoreServer("127.0.0.1", secret)
    try:
        doors: list[tuple[str, int]] = []
        if place.local_size != place.size:
            present = network.interfaces()
            # With no interface of the given names, the ranks still meet, so that all of them can say so.
            for each in network.usable(present, settings.interfaces()) or network.usable(present):
                with contextlib.suppress(OSError):  # an IPv6 address that is not confirmed yet
                    if len(doors) < _MAX_ADDRESSES:
                        doors.append((each.address, server.listen(each.address)))
        fields = [_VERSION, token.hex(), network.machine(), str(server.port)]
        line = ",".join(fields + [f"{address}/{port}" for address, port in doors])
        with _posted(line, couriers) as publisher:
            where = ", ".join(_spell(*door) for door in doors) or "loopback"
            yield server, secret, f"Rank 0 listened on {where}, and made that known through {publisher}."
        server.stop_listening()
    except BaseException:
        server.close()
        raise


def accept(place: Placement, couriers: list[Publisher]) -> tuple[wire.Channel, bytes]:
    """The other ranks' side: a connection to the store, and the secret."""
    began, limit, told = time.monotonic(), settings.start_timeout(), False
    looked: dict[str, str] = {}
    dialled: dict[str, str] = {}
    while True:
        for publisher in couriers:
            try:
                line = publisher.fetch()
            except OSError as error:
                looked[str(publisher)] = _cause(error)
                continue
            looked[str(publisher)] = "nothing there"
            if not line:
                continue
            secret, doors = _read(line)
            dialled = {} if doors else {"rank 0": "it has no address but loopback"}
            for door in doors:
                try:  # impatient at first, so that a network that drops packets does not delay the next
                    return wire.dial(*door, secret, reach=min(1 + (time.monotonic() - began) / 2, 8)), secret
                except OSError as error:
                    dialled[_spell(*door)] = _cause(error)
        waited = time.monotonic() - began
        problem = "cannot reach rank 0" if dialled else "has no word from rank 0"
        report = f"rank {place.rank} on {socket.gethostname()} {problem} after {waited:.0f} s. Tried:"
        report += "".join(f"\n  {what}: {why}" for what, why in (dialled or looked).items())
        if waited >= limit:
            fix = "Check the firewall and --network-interface" if dialled else "Call init() on every rank"
            raise StartError(f"{report}\n{fix}, or allow more time with HOROVOD_START_TIMEOUT.")
        if waited > PATIENCE and not told and (dialled or place.rank == 1):
            say(report)
            told = True
        time.sleep(min(0.005 + waited / 20, 0.5))


@contextlib.contextmanager
def _posted(line: str, couriers: list[Publisher]) -> Iterator[Publisher]:
    failures = ""
    for publisher in couriers:
        try:
            publisher.post(line)
        except OSError as error:
            failures += f"\n  {publisher}: {error}"
            continue
        try:
            if failures:
                say(f"the ranks find each other through {publisher}. Tried first:{failures}")
            yield publisher
        finally:
            with contextlib.suppress(OSError):  # the line leads nowhere once rank 0 stops listening
                publisher.withdraw()
        return
    raise StartError(
        f"rank 0 cannot tell the others its address. Tried:{failures}\nStart the job with `rondel run`."
    )


def _read(line: str) -> tuple[bytes, list[tuple[str, int]]]:
    version, *fields = line.split(",")
    if version != _VERSION:
        raise StartError("rank 0 runs another version of rondel. Install the same on every host.")
    token, machine, loopback_port, *others = fields
    doors = [(address, int(port)) for address, _, port in (door.partition("/") for door in others)]
    if machine == network.machine():
        doors = [("127.0.0.1", int(loopback_port))]
    return _secret(bytes.fromhex(token)), doors


def _secret(token: bytes) -> bytes:
    # Anyone on the network can read torch's store. With RONDEL_SECRET set, that is not enough to join.
    return wire.derive(token, settings.secret())


def _spell(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def _cause(error: OSError) -> str:
    return error.strerror or str(error)
