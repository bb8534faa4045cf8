"""Finds MASTER_ADDR for plain torch.distributed: an address of rank 0's host that the other hosts reach.

Names cannot be trusted for this: many hosts resolve their own to 127.0.1.1, and ssh aliases resolve nowhere.
"""

import contextlib
import ipaddress
import queue
import socket
import threading
import time
from collections.abc import Sequence

from rondel.net import wire
from rondel.system import network

_PROBE_SECONDS = 5.0
_STRAGGLER_SECONDS = 0.3


def free_port() -> int:
    with socket.socket(socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET) as probe:
        probe.bind(("", 0))
        port: int = probe.getsockname()[1]
        return port


def offer(secret: bytes, named: Sequence[str]) -> dict[str, wire.Listener]:
    """Listen on each address that may lead to other hosts, the most promising first."""
    listeners = {}
    for interface in network.usable(network.interfaces(), named):
        with contextlib.suppress(OSError):  # an IPv6 address that is still tentative
            listeners[interface.address] = wire.Listener(interface.address, secret, wire.Channel.close)
    return listeners


def probe(secret: bytes, ports: dict[str, int]) -> dict[str, str]:
    """The offered addresses that answer, each with this host's own address on the way there."""
    results: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()

    def attempt(address: str) -> None:
        try:
            with contextlib.closing(wire.dial(address, ports[address], secret, _PROBE_SECONDS)) as channel:
                results.put({address: channel.socket.getsockname()[0]})
        except OSError:
            results.put({})

    for address in ports:
        threading.Thread(target=attempt, args=(address,), daemon=True).start()
    reached: dict[str, str] = {}
    deadline = time.monotonic() + _PROBE_SECONDS
    with contextlib.suppress(queue.Empty):
        for _ in ports:
            reached |= results.get(timeout=max(0, deadline - time.monotonic()))
            if reached:
                deadline = min(deadline, time.monotonic() + _STRAGGLER_SECONDS)
    return reached


def gloo_interface(address: str, named: bool) -> str | None:
    """The interface with `address`, if it is `named` or if torch's Gloo cannot go by the host's name."""
    with contextlib.suppress(OSError):
        own = None if named else socket.getaddrinfo(socket.gethostname(), None)[0][4][0]
        if own and not ipaddress.ip_address(own).is_loopback:
            return None
    return next((each.name for each in network.interfaces() if each.address == address), None)
