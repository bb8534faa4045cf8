"""Tests which addresses other hosts really reach, and picks the fastest of them for each host.

In `find`, one rank a host takes part. In each round the first host picks an address for every host. Each
listens on its own, and dials the hosts 1, 2, 4, ... places after it. A subnet in which any dial fails is
dropped, and the next round begins. As the dials include a ring, a network of islands fails too.
"""

import contextlib
import queue
import socket
import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from rondel import settings
from rondel.errors import StartError
from rondel.net import summary, wire
from rondel.system import network
from rondel.system.network import Interface

_REACH_SECONDS = 4  # enough for TCP to send its first packet three times
_SHOWN = 12
# From a topic, this host's value, and the hosts whose values it wants (None for all), to every host's value.
_Gather = Callable[[str, Any, list[int] | None], list[Any]]


def listen(address: str, secret: bytes) -> wire.Listener:
    """Answers `dial` at `address`."""
    return wire.Listener(address, secret, wire.Channel.close)


def dial(targets: Mapping[str, tuple[int, bytes]], linger: float | None = None) -> dict[str, str | OSError]:
    """Dial each address, with its port and secret, at once. Gives for each the local address that reached it,
    or the error. With `linger`, those that take so much longer than a success are left out."""
    arrivals: queue.SimpleQueue[tuple[str, str | OSError]] = queue.SimpleQueue()

    def attempt(address: str) -> None:
        try:
            with wire.dial(address, *targets[address], reach=_REACH_SECONDS).socket as sock:
                arrivals.put((address, sock.getsockname()[0]))
        except OSError as error:
            arrivals.put((address, error))

    for address in targets:
        threading.Thread(target=attempt, args=(address,), name="rondel-probe", daemon=True).start()
    results, timeout = {}, None
    with contextlib.suppress(queue.Empty):
        for _ in targets:
            address, results[address] = arrivals.get(timeout=timeout)
            if isinstance(results[address], str):
                timeout = linger
    return results


def choose(offers: Sequence[Sequence[Interface]], dropped: Collection[str] = ()) -> list[Interface] | None:
    """One of each host's `offers`, in no `dropped` subnet; None if some host has none."""
    owners = Counter(address for offer in offers for address in {each.address for each in offer})
    members = Counter(subnet for offer in offers for subnet in {each.subnet for each in offer})
    speed: dict[str, int] = {}
    for each in (each for offer in offers for each in offer):
        speed[each.subnet] = min(each.mbits, speed.get(each.subnet, each.mbits))

    def cost(each: Interface, ipoib: bool) -> tuple[bool, bool, int, int]:
        # A subnet that no other host is in may be routed, but is more often a private bridge or a tunnel.
        alone = members[each.subnet] == 1
        return (each.kind == "ipoib") != ipoib, alone, -speed[each.subnet], -members[each.subnet]

    candidates = [
        [each for each in offer if owners[each.address] == 1 and each.subnet not in dropped]
        for offer in offers
    ]
    ipoib = all(any(each.kind == "ipoib" for each in offer) for offer in candidates)
    plans = []
    for ipv6 in (False, True):  # Gloo cannot mix the two
        left = [[each for each in offer if each.ipv6 == ipv6] for offer in candidates]
        if all(left):
            plans.append([min(offer, key=lambda each: (cost(each, ipoib), each.subnet)) for offer in left])
    return min(plans, key=lambda plan: max(cost(each, ipoib) for each in plan), default=None)


def find(host: int, names: Sequence[str], secret: bytes, gather: _Gather) -> tuple[Interface, list[str]]:
    """Collective over hosts. This host's choice, and the dials that failed on the way, in words."""
    present, named = network.interfaces(), settings.interfaces()
    wanted = f"named {' or '.join(named)} " if named else ""
    complaint = f"has no interface {wanted}that leads to other hosts; it has {', '.join(map(str, present))}"
    own = network.usable(present, named)
    replies = gather("probe/offers", own or f"{socket.gethostname()} {complaint}", [] if host else None)
    dropped: set[str] = set()
    failures: list[str] = []
    while True:
        topic = f"probe/{len(dropped)}"
        plan = gather(f"{topic}/plan", None if host else _plan(names, replies, dropped, failures), [0])[0]
        if isinstance(plan, str):
            raise StartError(plan)
        chosen = own[summary.unpack(plan)[host]]
        if not (failed := _try_plan(host, names, chosen, secret, gather, topic)):
            return chosen, failures
        dropped.update(subnet for subnet, _ in failed)
        failures += [text for _, text in failed]


def _plan(
    names: Sequence[str], replies: list[Any], dropped: set[str], failures: list[str]
) -> summary.Summary | str:
    """For each host, the position in its offer of the address to try. If there is none, the error's text."""
    if complaints := [reply for reply in replies if isinstance(reply, str)]:
        return _no_network(complaints)
    offers = [[Interface(*fields) for fields in offer] for offer in replies]
    if plan := choose(offers, dropped):
        return summary.pack({host: offers[host].index(each) for host, each in enumerate(plan)})
    offered = [f"{name} has {', '.join(map(str, offer))}" for name, offer in zip(names, offers, strict=True)]
    return _no_network(failures or offered)


def _try_plan(
    host: int, names: Sequence[str], chosen: Interface, secret: bytes, gather: _Gather, topic: str
) -> list[tuple[str, str]]:
    """Every host's failures, each with the subnet of the address that failed."""

    def key(target: int) -> bytes:  # its own, so that another host of the job cannot answer for it
        return wire.derive(secret, f"probe {target}")

    with contextlib.ExitStack() as listening:
        port, failed = None, []
        try:
            port = listening.enter_context(contextlib.closing(listen(chosen.address, key(host)))).port
        except OSError as error:
            failed.append(
                (chosen.subnet, f"{names[host]} cannot listen on {chosen}: {error.strerror or error}")
            )
        targets = [(host + 2**step) % len(names) for step in range((len(names) - 1).bit_length())]
        ends = gather(f"{topic}/ports", [port, *chosen], targets)
        plan = {each: Interface(*ends[each][1:]) for each in targets if ends[each][0]}
        results = dial({theirs.address: (ends[each][0], key(each)) for each, theirs in plan.items()})
        for target, theirs in plan.items():
            if isinstance(result := results[theirs.address], OSError):
                what = f"{names[host]} cannot reach {names[target]} at {theirs}"
                failed.append((theirs.subnet, f"{what}: {result.strerror or result}"))
        return [each for found in gather(f"{topic}/failed", failed, None) for each in found]


def _no_network(lines: list[str]) -> str:
    shown = lines[:_SHOWN] + [f"and {len(lines) - _SHOWN} more"] * (len(lines) > _SHOWN)
    fix = (
        "Name one interface of every host in --network-interface or GLOO_SOCKET_IFNAME, or set neither."
        if settings.interfaces()
        else "Give the hosts a common network, and let its firewall pass TCP between them on all ports."
    )
    return "\n  ".join(["no network joins all hosts of the job.", *shown]) + f"\n{fix}"
