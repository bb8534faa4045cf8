"""Words the line that a job prints when it starts, and the warning about InfiniBand that goes unused."""

from typing import Any

from rondel.text.tables import fold_hosts

_RDMA_FIX = "install mpi4py for the cluster's MPI and start with mpirun or `rondel run --mpi`"


def line(size: int, transport: str, uses: list[dict[str, Any]]) -> str:
    """`uses` has each host's `bootstrap.banner.network_use`."""
    hosts = f"{len(uses)} host{'s' * (len(uses) > 1)}"
    interfaces = ", ".join(dict.fromkeys(use["interface"] for use in uses))
    return f"{size} ranks on {hosts}, transport {transport}, interface {interfaces}"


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
