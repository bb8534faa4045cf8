"""Formats a report as text."""

from collections.abc import Iterator

from rondel.doctor.findings import Facts, format_limit, format_rate
from rondel.errors import name_ranks

_LINKS_SHOWN = 56  # all of eight hosts


def lines(report: Facts) -> Iterator[str]:
    hosts, links = report["hosts"], report["links"]
    transport = report["transport"] or "unknown"
    yield f"launcher {report['launcher']}, ranks {report['size']}, transport {transport}"
    for host in hosts:
        yield f"\n{host['name']}"
        yield from (f"  {label:12}{text}" for label, text in _host(host))
    if links:
        if len(links) > _LINKS_SHOWN:
            yield f"\nThe slowest of {len(links)} links; --json lists all."
            links = sorted(links, key=lambda link: link["mbits"] or 0)[:_LINKS_SHOWN]
        rows = [("link", "latency", "TCP", "link rate")]
        for link in links:
            measured = "-", "failed"
            if not link["error"]:
                measured = f"{link['latency_us']:.0f} µs", format_rate(link["mbits"])
            rows.append((f"{link['from']} -> {link['to']}", *measured, format_rate(link["rate_mbits"])))
        width = max(len(row[0]) for row in rows)
        yield ""
        yield from (f"{name:{width}}" + "".join(f"{cell:>13}" for cell in cells) for name, *cells in rows)
    if trials := report.get("cuda"):
        yield from _gpus(trials, len(hosts))
    yield ""
    for finding in report["findings"]:
        yield f"{finding['level']}: {finding['problem']}\n  fix: {finding['fix']}"
    if report["ok"]:
        yield "No fault found."


def _gpus(trials: list[Facts], hosts: int) -> Iterator[str]:
    yield ""
    for trial in trials:
        way = "through host memory"
        if trial["nccl"]:
            network = {"IB": "InfiniBand or RoCE", "Socket": "sockets"}.get(
                trial["network"], trial["network"]
            )
            way = "over NCCL" + f", between hosts on {network or 'an unknown network'}" * (hosts > 1)
        yield f"rank {trial['rank']} on cuda:{trial['index']}, {trial['name']} {trial['uuid']}: {way}"
    if trials[1:] and not any(trial["error"] for trial in trials):
        speeds = {name: min(trial["busbw"][name] for trial in trials) for name in trials[0]["busbw"]}
        yield "bus bandwidth of allreduce: " + ", ".join(f"{n} {s:.3g} GB/s" for n, s in speeds.items())


def _host(host: Facts) -> Iterator[tuple[str, str]]:
    yield "versions", ", ".join(f"{name} {version}" for name, version in host["versions"].items() if version)
    yield "cpu", f"{host['cpu']}; cores {host['cores']}, NUMA nodes {host['numa_nodes']}"
    for rank in host["ranks"]:
        cpus = name_ranks(rank["cpus"]).partition(" ")[2]
        gpus = ", ".join(gpu["name"] for gpu in rank["gpus"]) or "none"
        locked = format_limit(rank["memlock_bytes"])
        yield f"rank {rank['rank']}", f"CPUs {cpus}; GPUs {gpus}; locked memory {locked}"
    for each in host["interfaces"]:
        if each["in_use"] or each["kind"] != "loopback":
            rate = f", {format_rate(each['mbits'])}" * bool(each["mbits"])
            traits = f"{each['kind']}{rate}, MTU {each['mtu']}" + ", in use" * each["in_use"]
            yield "interface", f"{each['name']} {each['address']}: {traits}"
    for port in host["infiniband"]:
        rate = format_rate(port["gbits"] * 1000)
        yield "InfiniBand", f"{port['name']}: {port['state']}, {port['link_layer']}, {rate}"
    if not host["infiniband"]:
        yield "InfiniBand", "none"
