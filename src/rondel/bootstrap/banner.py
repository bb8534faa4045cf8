"""Gathers each host's network facts, and has rank 0 print the start-up line from them."""

from typing import Any

from rondel import settings
from rondel.bootstrap.rendezvous import JobInfo
from rondel.system import network
from rondel.text import startup
from rondel.text.messages import say, say_once


def announce(info: JobInfo, transport: str, rdma: bool) -> None:
    """Collective. `transport` is shown as given; `rdma` says that it can use InfiniBand directly."""
    leaders = info.leaders
    if info.size == 1 or info.rank not in leaders:
        return
    if len(leaders) == 1:
        return say(startup.line(info.size, transport, [{"interface": info.interface}]))
    uses = info.gather("banner", network_use(info), leaders)
    if info.rank == 0:
        say(startup.line(info.size, transport, uses))
        if not rdma and (unused := startup.unused_infiniband(uses, info.failed_probes)):
            say_once("warning: {} {}".format(*unused))


def network_use(info: JobInfo) -> dict[str, Any]:
    ipoib = [each.name for each in network.interfaces() if each.kind == "ipoib"]
    ports = [port for port in network.infiniband_ports() if port.active and port.link_layer == "InfiniBand"]
    return {
        "host": info.host_names[info.rank],
        "interface": info.interface,
        "ipoib": ipoib,
        "ports": [f"{port.name} ({port.gbits:g} Gb/s)" if port.gbits else port.name for port in ports],
        "named": bool(settings.interfaces()),
    }
