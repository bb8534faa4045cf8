"""Finds MASTER_ADDR for plain torch.distributed: an address of rank 0's host that the other hosts reach.

Host names will not do: many hosts resolve their own to 127.0.1.1, and ssh aliases resolve nowhere.
"""

import contextlib
import ipaddress
import socket
from collections.abc import Sequence

from rondel.net import probe as probing
from rondel.net import wire
from rondel.system import network

_STRAGGLER_SECONDS = 0.3


def free_port() -> int:
    with socket.socket(socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET) as sock:
        sock.bind(("", 0))
        return int(sock.getsockname()[1])


def offer(secret: bytes, named: Sequence[str]) -> dict[str, wire.Listener]:
    """Listen on each address that may lead to other hosts, the most promising first."""
    listeners = {}
    for interface in network.usable(network.interfaces(), named):
        with contextlib.suppress(OSError):  # an IPv6 address that is still tentative
            listeners[interface.address] = probing.listen(interface.address, secret)
    return listeners


def probe(secret: bytes, ports: dict[str, int]) -> dict[str, str]:
    """The offered addresses that answer, each with the local address from which it was reached."""
    results = probing.dial({address: (port, secret) for address, port in ports.items()}, _STRAGGLER_SECONDS)
    return {address: own for address, own in results.items() if isinstance(own, str)}


def gloo_interface(address: str, named: bool) -> str | None:
    """The value for GLOO_SOCKET_IFNAME: the interface with `address`. None if the user has `named` none and
    the host's name resolves to more than loopback, so that Gloo's own choice works."""
    with contextlib.suppress(OSError):
        own = None if named else socket.getaddrinfo(socket.gethostname(), None)[0][4][0]
        if own and not ipaddress.ip_address(own).is_loopback:
            return None
    return next((each.name for each in network.interfaces() if each.address == address), None)
