"""Runs the checks on all ranks, and assembles the report."""

import contextlib
from operator import itemgetter
from typing import Any

from rondel.bootstrap import banner, rendezvous
from rondel.bootstrap.placement import Placement
from rondel.doctor import facts, findings, links
from rondel.doctor.findings import Finding
from rondel.errors import HorovodInternalError, StartError
from rondel.text import startup

_FORMAT = 1


def collect() -> dict[str, Any] | None:
    """Collective. Rank 0 gets the report. A StartError if the ranks cannot find each other."""
    with contextlib.closing(rendezvous.meet()) as info:
        report, uses = _gather_facts(info)
        found = findings.diagnose(report)
        if _can_train(report["hosts"]):
            report["transport"], report["rdma"], error = _try_allreduce()
            if errors := [text for text in info.exchange("doctor/allreduce", error) if text]:
                fix = "Try RONDEL_TRANSPORT=gloo, to learn whether the transport or the network is at fault."
                found.insert(0, Finding("fault", [], f"a trial allreduce failed: {errors[0]}", fix))
    unused = startup.unused_infiniband(uses, info.failed_probes)
    if unused and len(uses) > 1 and not report["rdma"]:
        found.append(Finding("warning", [use["host"] for use in uses if use["ports"]], *unused))
    if info.failed_probes:
        problem = f"a better network was passed over: {info.failed_probes[0]}."
        found.append(Finding("warning", [], problem, "Repair it, or name another in --network-interface."))
    return _with_findings(report, found) if info.rank == 0 else None


def for_failed_start(place: Placement, error: ValueError) -> dict[str, Any]:
    problem, _, fix = str(error).rpartition("\n")
    fault = Finding("fault", [], problem or "the job cannot start.", fix)
    return _with_findings(_empty(place.launcher, place.size), [fault])


def _gather_facts(info: rendezvous.JobInfo) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """A report with hosts and links, and each host's use of its networks."""
    mine: dict[str, Any] = {"rank": facts.of_rank(info)}
    info.exchange("doctor/loaded", None)  # a barrier: a rank that imports torch would slow a measurement
    if info.rank in info.leaders:
        mine |= {"host": facts.of_host(info), "use": banner.network_use(info)}
        mine["links"] = links.measure(info) if len(info.hosts) > 1 else []
    gathered = info.exchange("doctor/facts", mine)
    leaders = [gathered[rank] for rank in info.leaders]
    report = _empty(info.launcher, info.size)
    report["links"] = sorted(
        (link for each in leaders for link in each["links"]), key=itemgetter("from", "to")
    )
    report["hosts"] = [
        {**gathered[ranks[0]]["host"], "ranks": [gathered[rank]["rank"] for rank in ranks]}
        for ranks in info.hosts
    ]
    return report, [each["use"] for each in leaders]


def _can_train(hosts: list[dict[str, Any]]) -> bool:
    versions = {(host["versions"]["rondel"], host["versions"]["torch"]) for host in hosts}
    return len(versions) == 1 and not any(rank["torch_error"] for host in hosts for rank in host["ranks"])


def _empty(launcher: str, size: int) -> dict[str, Any]:
    unknown: dict[str, Any] = {"transport": None, "rdma": False, "hosts": [], "links": []}
    return {"format": _FORMAT, "launcher": launcher, "size": size, **unknown}


def _with_findings(report: dict[str, Any], found: list[Finding]) -> dict[str, Any]:
    names = [host["name"] for host in report["hosts"]]
    return {
        **report,
        "links": [{**link, "from": names[link["from"]], "to": names[link["to"]]} for link in report["links"]],
        "findings": [finding._asdict() for finding in found],
        "ok": all(finding.level != "fault" for finding in found),
    }


def _try_allreduce() -> tuple[str | None, bool, str | None]:
    """Start as a training script does. The transport, whether it has RDMA, and what went wrong."""
    import torch

    import rondel.torch as hvd
    from rondel.runtime import job

    try:
        hvd.init()
        assert job.current
        routes, total = job.current.routes, hvd.allreduce(torch.ones(1 << 16), op=hvd.Sum)
        right = bool((total == hvd.size()).all())
        return routes.name, routes.rdma, None if right else "the sum is wrong"
    except (HorovodInternalError, StartError) as error:
        return None, False, str(error)
    finally:
        hvd.shutdown()
