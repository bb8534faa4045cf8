"""Finds the problems in a report, each with its fix. It looks at nothing but the report."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rondel.doctor.links import ONE_STREAM_MBITS
from rondel.text.tables import fold_hosts

Facts = dict[str, Any]
_ENOUGH_LOCKED = 1 << 30
_BINDING_FIX = {
    "srun": "Give each task its share of the node with --cpus-per-task, on the srun line too.",
    "Open MPI": "Pass --bind-to none, or --map-by slot:PE=N, to mpirun.",
    "MPICH": "Pass -bind-to none to mpirun; with Intel MPI, set I_MPI_PIN_DOMAIN=auto.",
}


class Finding(NamedTuple):
    level: str  # a fault breaks or badly slows a job; a warning may be intended
    hosts: list[str]
    problem: str
    fix: str


def diagnose(report: Facts) -> list[Finding]:
    """Faults first. Hosts with the same problem share one finding."""
    hosts = report["hosts"]
    merged: dict[tuple[str, str, str], list[str]] = {}
    for host in hosts:
        checks = _software(host), _cores(host, report["launcher"]), _gpus(host), _infiniband(host, hosts)
        for key in itertools.chain(*checks):
            merged.setdefault(key, []).append(host["name"])
    found = [
        Finding(level, names, f"{fold_hosts(names)}: {problem}", fix)
        for (level, problem, fix), names in merged.items()
    ]
    found += [*_outliers(hosts), *_links(report["links"], hosts)]
    return sorted(found, key=lambda finding: finding.level != "fault")


def of_gpu_trial(report: Facts) -> Iterator[Finding]:
    trials, hosts = report["cuda"], report["hosts"]
    if error := next((trial["error"] for trial in trials if trial["error"]), None):
        fix = "Try NCCL_IB_DISABLE=1, NCCL_P2P_DISABLE=1 or NCCL_SOCKET_IFNAME, to learn what is at fault."
        yield Finding("fault", [], f"a trial allreduce on the GPUs failed: {error}", fix)
    on_sockets = [
        host["name"]
        for host in hosts
        if hosts[1:] and any(port["state"] == "ACTIVE" for port in host["infiniband"])
        if any(trials[rank["rank"]]["network"] == "Socket" for rank in host["ranks"])
    ]
    if on_sockets:
        problem = f"{fold_hosts(on_sockets)}: NCCL uses sockets, though an RDMA port is active."
        fix = "Unset NCCL_IB_DISABLE, check NCCL_IB_HCA, and install libibverbs with the adapter's provider."
        yield Finding("warning", on_sockets, problem, fix)


def _in_use(host: Facts) -> Facts:
    return next((each for each in host["interfaces"] if each["in_use"]), {"name": "?", "mbits": 0, "mtu": 0})


def format_rate(mbits: float) -> str:
    return f"{mbits / 1000:.4g} Gb/s" if mbits >= 1000 else f"{mbits:.3g} Mb/s" if mbits else "unknown"


def format_limit(size: int | None) -> str:
    return "unlimited" if size is None else f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB"


def _software(host: Facts) -> Iterator[tuple[str, str, str]]:
    for error in {rank["torch_error"] for rank in host["ranks"]} - {None}:
        yield "fault", f"torch does not load: {error}", "Install torch for the Python that the job runs."
    if not host["native_core"]:
        fix = "Install a C++ compiler, then install rondel again."
        yield "warning", "rondel has no native core, so ranks of one host talk over TCP.", fix


def _cores(host: Facts, launcher: str) -> Iterator[tuple[str, str, str]]:
    ranks = host["ranks"]
    cores = sum({tuple(rank["cpus"]): rank["cores"] for rank in ranks}.values())
    fix = _BINDING_FIX.get(launcher, "Widen the CPU mask (taskset, the container's cpuset, the allocation).")
    if len(ranks) > host["cores"]:
        problem = f"{len(ranks)} ranks share {host['cores']} cores."
        yield "warning", problem, "Start at most one rank for each core."
    elif len(ranks) > cores:
        yield "warning", f"{len(ranks)} ranks are bound to {cores} of {host['cores']} cores.", fix
    elif cores <= host["cores"] / 2 and any(rank["cores"] == 1 for rank in ranks):
        problem = f"ranks use {cores} of {host['cores']} cores; a rank and its loader workers share one."
        yield "warning", problem, fix


def _gpus(host: Facts) -> Iterator[tuple[str, str, str]]:
    ranks = host["ranks"]
    views = [
        [gpu["uuid"] for gpu in rank["gpus"]]
        or (rank["cuda_visible_devices"] or "").replace(",", " ").split()
        for rank in ranks
    ]
    cards = {gpu["uuid"] for rank in ranks for gpu in rank["gpus"]}
    if host["gpu_devices"] and not cards:
        fix = "Install a CUDA or ROCm build of torch that suits the driver, and ask for GPUs in the job."
        yield "warning", "there are GPUs, but torch sees none.", fix
    if 0 < len(cards) < len(ranks):
        problem = f"{len(ranks)} ranks share {len(cards)} GPUs, so gradients go through host memory."
        yield "warning", problem, "Start one rank for each GPU."
    elif len(ranks) > 1 and all(len(view) == 1 and view != ["-1"] for view in views):
        problem = "each rank sees one GPU, so set_device(local_rank()) fails above local rank 0."
        fix = "Use cuda:0; or in Slurm replace --gpus-per-task with --gpus-per-node, or add --gpu-bind=none."
        yield "warning", problem, fix


def _infiniband(host: Facts, hosts: list[Facts]) -> Iterator[tuple[str, str, str]]:
    def active(of: Facts) -> list[Facts]:
        return [p for p in of["infiniband"] if p["state"] == "ACTIVE" and p["link_layer"] == "InfiniBand"]

    best = max((port["gbits"] for each in hosts for port in active(each)), default=0)
    for port in host["infiniband"]:
        if port["state"] == "INIT" and port["link_layer"] == "InfiniBand":
            problem = f"InfiniBand port {port['name']} has a link but stays in INIT."
            yield "warning" if active(host) else "fault", problem, "Start a subnet manager (opensm)."
        if port["errors"]:
            counts = ", ".join(f"{name} {count}" for name, count in port["errors"].items())
            fix = "If the counts grow from run to run, have the cable checked."
            yield "warning", f"port {port['name']} has counted errors: {counts}.", fix
    if not active(host):
        if any(map(active, hosts)):
            fix = "Bring its port up (see ibstat), or leave the host out."
            level = "fault" if host["infiniband"] else "warning"
            yield level, "no InfiniBand port is active, unlike elsewhere.", fix
        return
    if 0 < (rate := max(port["gbits"] for port in active(host))) < best:
        fix = "Have the cable and the switch port checked, or leave the host out."
        yield "fault", f"InfiniBand runs at {rate:g} Gb/s, against {best:g} Gb/s elsewhere.", fix
    if not host["verbs_devices"]:
        fix = "Load ib_uverbs; give a container --device /dev/infiniband."
        yield "warning", "/dev/infiniband has no uverbs device, so RDMA cannot be used.", fix
    limits = [rank["memlock_bytes"] for rank in host["ranks"] if rank["memlock_bytes"] is not None]
    if limits and min(limits) < _ENOUGH_LOCKED:
        fix = "Set `ulimit -l unlimited`; with Slurm add --propagate=NONE; with Docker --ulimit memlock=-1."
        yield "fault", f"ranks may lock only {format_limit(min(limits))} of memory, too little for RDMA.", fix


def _outliers(hosts: list[Facts]) -> Iterator[Finding]:
    def gpu_model(host: Facts) -> str | None:
        return next((gpu["name"] for gpu in host["ranks"][0]["gpus"]), None)

    same_software = "Use one environment on all hosts."
    same_hardware = "The slowest host sets the pace: ask for nodes of one kind."
    traits: list[tuple[str, str, Callable[[Facts], Any], str]] = [
        ("fault", "rondel", lambda host: host["versions"]["rondel"], same_software),
        ("fault", "torch", lambda host: host["versions"]["torch"], same_software),
        ("fault", "Python", lambda host: host["versions"]["python"].rpartition(".")[0], same_software),
        ("warning", "CPU", lambda host: f"{host['cpu']} with {host['cores']} cores", same_hardware),
        ("warning", "GPU", gpu_model, same_hardware),
        ("warning", "MTU", lambda host: _in_use(host)["mtu"], "Set one MTU on all hosts of a network."),
    ]
    for level, trait, value_of, fix in traits:
        (usual, _), *others = Counter(map(value_of, hosts)).most_common()
        for value, _ in others:
            odd = [host["name"] for host in hosts if value_of(host) == value]
            rest = fold_hosts(host["name"] for host in hosts if value_of(host) == usual)
            problem = f"{fold_hosts(odd)}: {trait} is {value}, against {usual} on {rest}."
            yield Finding(level, odd, problem, fix)


def _links(links: list[Facts], hosts: list[Facts]) -> Iterator[Finding]:
    def ends(link: Facts) -> list[str]:
        return [hosts[link["from"]]["name"], hosts[link["to"]]["name"]]

    for link in (link for link in links if link["error"]):
        problem = "{} to {}: ".format(*ends(link)) + f"the measurement failed: {link['error']}."
        yield Finding("fault", ends(link), problem, "Check the firewall, and that all MTUs on the way agree.")
    if not (links := [link for link in links if not link["error"]]):
        return
    # A link should match the best one, and reach its nominal rate as far as one TCP stream can.
    rate = max(_in_use(host)["mbits"] for host in hosts)
    best = max(link["mbits"] for link in links)
    expected = min(max(best, ONE_STREAM_MBITS), rate) if rate else best

    def finding(names: list[str], subject: str, group: list[Facts]) -> Finding:
        worst = min(link["mbits"] for link in group)
        problem = f"{subject} {format_rate(worst)}, where {format_rate(expected)} is expected."
        fix = "Check the cable, the switch port, traffic shaping and other load; or leave the host out."
        return Finding("fault" if worst < expected / 8 else "warning", names, problem, fix)

    if best < expected / 2:
        fastest = [link for link in links if link["mbits"] == best]
        yield finding([host["name"] for host in hosts], "all links are slow: the best carries", fastest)
        expected = best  # so that a host which is slower still stands out
    slow = [link for link in links if link["mbits"] < expected / 2]
    explained = []
    for end, verb in (("from", "sends"), ("to", "receives")):
        total = Counter(link[end] for link in links)
        for index, count in Counter(link[end] for link in slow).items():
            if count == total[index] > 1:
                host, group = hosts[index], [link for link in slow if link[end] == index]
                explained += group
                subject = f"{host['name']} {verb} on {_in_use(host)['name']} at only"
                yield finding([host["name"]], subject, group)
    for link in slow:
        if link not in explained:
            yield finding(ends(link), "the link from {} to {} carries only".format(*ends(link)), [link])
    quickest = min(link["latency_us"] for link in links)
    late = max(links, key=lambda link: link["latency_us"])
    if (latency := late["latency_us"]) > max(10 * quickest, 500):
        problem = "{} to {}: ".format(*ends(late)) + f"latency is {latency:g} µs, against {quickest:g}."
        yield Finding("warning", ends(late), problem, "Ask for hosts on one switch, and look for other load.")
