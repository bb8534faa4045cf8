"""The line that rank 0 prints when a job starts, and the warning about InfiniBand that goes unused."""

from typing import Any

from rondel import settings
from rondel.bootstrap.rendezvous import JobInfo
from rondel.system import network
from rondel.text.messages import say, say_once
from rondel.text.tables import fold_hosts

_RDMA_FIX = "install mpi4py for the cluster's MPI and start with mpirun or `rondel run --mpi`"


def announce(info: JobInfo, transport: str, rdma: bool) -> None:
    """Collective. `transport` is shown as given; `rdma` says that it can use InfiniBand directly."""
    uses = network_uses(info)
    if info.rank == 0 and info.size > 1:
        hosts = f"{len(info.hosts)} host{'s' * (len(info.hosts) > 1)}"
        interfaces = ", ".join(dict.fromkeys(use["interface"] for use in uses)) or info.interface
        say(f"{info.size} ranks on {hosts}, transport {transport}, interface {interfaces}")
        if not rdma and (unused := unused_infiniband(uses, info.failed_probes)):
            say_once("warning: {} {}".format(*unused))


def network_uses(info: JobInfo) -> list[dict[str, Any]]:
    """Collective. What each host uses and could use. Empty on one host, and on any but a host's leader."""
    if len(info.hosts) == 1 or info.rank not in info.leaders:
        return []
    ports = [port for port in network.infiniband_ports() if port.active and port.link_layer == "InfiniBand"]
    use = {
        "interface": info.interface,
        "ipoib": [each.name for each in network.interfaces() if each.kind == "ipoib"],
        "ports": [f"{port.name} ({port.gbits:g} Gb/s)" if port.gbits else port.name for port in ports],
        "named": bool(settings.interfaces()),
    }
    uses = zip(info.leaders, info.gather("banner", use, info.leaders), strict=True)
    return [{"host": info.host_names[rank], **each} for rank, each in uses]


def unused_infiniband(uses: list[dict[str, Any]], failed_probes: list[str]) -> tuple[str, str] | None:
    """The warning for a transport without RDMA, and its fix. None if no host has InfiniBand."""
    if not (equipped := [use for use in uses if use["ports"]]):
        return None
    idle = [use for use in equipped if use["interface"] not in use["ipoib"]]
    first = (idle or equipped)[0]
    where = fold_hosts(use["host"] for use in idle or equipped)
    port = f"InfiniBand port {first['ports'][0]} on {where}"
    if not idle:
        return f"{port} carries CPU tensors over TCP (IPoIB), not RDMA.", f"For RDMA, {_RDMA_FIX}."
    if len(equipped) < len(uses):
        others = fold_hosts(use["host"] for use in uses if not use["ports"])
        fix = f"Leave out {others}, where no port is active, or bring one up there."
    elif bare := [use["host"] for use in uses if not use["ipoib"]]:
        fix = f"Have an IPoIB address set up on {fold_hosts(bare)}, or {_RDMA_FIX}."
    elif first["named"]:
        fix = f"Drop --network-interface and GLOO_SOCKET_IFNAME, or name {first['ipoib'][0]}."
    else:
        fix = f"Have IPoIB repaired{''.join(f' ({text})' for text in failed_probes[:1])}, or {_RDMA_FIX}."
    return f"{port} is active but unused: CPU tensors go over TCP on {first['interface']}.", fix
