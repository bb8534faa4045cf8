"""Reads this host's identity, network interfaces and InfiniBand ports."""

import hashlib
import ipaddress
import os
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rondel.system.machine import read

_SYSFS = Path("/sys/class")
# Bridges for the containers and virtual machines of one host. They lead to no other.
_LOCAL_BRIDGE = re.compile(r"docker|br-[0-9a-f]{12}$|virbr|podman|cni|lx[cd]br|kube-|nodelocaldns")
_ERROR_COUNTERS = ("symbol_error", "link_downed", "port_rcv_errors")


class Interface(NamedTuple):
    """One address of an interface that is up."""

    name: str
    address: str
    subnet: str
    kind: str  # ipoib, ethernet, bridge or loopback
    mbits: int  # 0 if unknown
    mtu: int

    @property
    def ipv6(self) -> bool:
        return ":" in self.address

    def __str__(self) -> str:
        return f"{self.name} ({self.address})"


class InfiniBandPort(NamedTuple):
    name: str  # mlx5_0:1
    state: str  # ACTIVE, DOWN, INIT or ARMED
    link_layer: str  # InfiniBand, or Ethernet for RoCE and iWARP
    gbits: float  # 0 if unknown
    interfaces: list[str]
    errors: dict[str, int]  # the counters that are not zero

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"


def machine() -> str:
    """Equal for processes that share a kernel and a loopback interface. Equal host names do not show that."""
    identity = read(Path("/proc/sys/kernel/random/boot_id")) or socket.gethostname()
    return hashlib.sha256(f"{identity} {os.stat('/proc/self/ns/net').st_ino}".encode()).hexdigest()[:16]


def interfaces() -> list[Interface]:
    import psutil

    found, links = [], psutil.net_if_stats()
    for name, entries in psutil.net_if_addrs().items():
        link = links.get(name.partition(":")[0])  # eth0:1 is a second address of eth0
        if not link or not link.isup:
            continue
        mbits = read(_SYSFS / "net" / name / "speed")
        speed = int(mbits) if mbits.isdigit() else link.speed
        for entry in entries:
            # An address with % is link-local IPv6, which means nothing to another host without a scope.
            if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address:
                bits = int(ipaddress.ip_address(entry.netmask or entry.address)).bit_count()
                subnet = ipaddress.ip_network((entry.address, bits), strict=False)
                kind = "loopback" if name == "lo" or subnet.is_loopback else _kind(name)
                found.append(Interface(name, entry.address, str(subnet), kind, speed, link.mtu))
    return found


def usable(present: Sequence[Interface], named: Sequence[str] = ()) -> list[Interface]:
    """Those that may lead to another host, the most promising first. If any are `named`, only they count."""
    if named:
        chosen = [each for each in present if each.name in named and each.kind != "loopback"]
    else:
        chosen = [each for each in present if each.kind in ("ipoib", "ethernet")]
    return sorted(chosen, key=lambda each: (each.kind != "ipoib", -each.mbits, each.ipv6))


def infiniband_ports() -> list[InfiniBandPort]:
    found = []
    for port in sorted(_SYSFS.glob("infiniband/*/ports/*")):
        device = port.parents[1]
        rate = re.match(r"\d+(\.\d+)?", read(port / "rate"))
        counters = {name: read(port / "counters" / name) for name in _ERROR_COUNTERS}
        errors = {name: int(text) for name, text in counters.items() if text.isdigit() and int(text)}
        state, layer = read(port / "state").rpartition(" ")[2], read(port / "link_layer")
        names = sorted(path.name for path in device.glob("device/net/*"))
        gbits = float(rate[0]) if rate else 0
        found.append(InfiniBandPort(f"{device.name}:{port.name}", state, layer, gbits, names, errors))
    return found


def nominal_rates(interface: str) -> dict[str, float]:
    """In bits a second, of `interface` and of each InfiniBand port. 0 if unknown."""
    rates = {each.name: each.mbits * 1e6 for each in interfaces() if each.name == interface}
    return rates | {port.name: port.gbits * 1e9 for port in infiniband_ports()}


def bytes_sent(interface: str) -> dict[str, int]:
    """By this host so far, over the same. An interface does not count RDMA, and a port counts in fours."""
    import psutil

    found = psutil.net_io_counters(pernic=True).get(interface.partition(":")[0])
    sent = {interface: found.bytes_sent} if found else {}
    for port in _SYSFS.glob("infiniband/*/ports/*"):
        if (words := read(port / "counters/port_xmit_data")).isdigit():
            sent[f"{port.parents[1].name}:{port.name}"] = 4 * int(words)
    return sent


def _kind(name: str) -> str:
    if name.startswith("ib") or read(_SYSFS / "net" / name / "type") == "32":
        return "ipoib"
    return "bridge" if _LOCAL_BRIDGE.match(name) else "ethernet"
