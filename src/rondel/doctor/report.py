"""Runs the checks on all ranks, and assembles the report."""

import contextlib
from operator import itemgetter

from rondel.bootstrap import banner, rendezvous
from rondel.bootstrap.placement import Placement
from rondel.doctor import facts, findings, links
from rondel.doctor.findings import Facts, Finding
from rondel.errors import HorovodInternalError, StartError

_FORMAT = 1


def collect() -> Facts | None:
    """Collective. Rank 0 gets the report. A StartError if the ranks cannot find each other."""
    with contextlib.closing(rendezvous.meet()) as info:
        report, uses = _blank(info) | _gather_facts(info), banner.network_uses(info)
        found = findings.diagnose(report)
        if _can_train(report["hosts"]):
            report["transport"], report["rdma"], error = _try_allreduce()
            if errors := [text for text in info.exchange("doctor/allreduce", error) if text]:
                fix = "Try RONDEL_TRANSPORT=gloo, to learn whether the transport or the network is at fault."
                found.insert(0, Finding("fault", [], f"a trial allreduce failed: {errors[0]}", fix))
            elif all(rank["gpus"] for host in report["hosts"] for rank in host["ranks"]):
                report["cuda"] = info.exchange("doctor/cuda", _try_gpus())
                found += findings.of_gpu_trial(report)
    if not report["rdma"] and (unused := banner.unused_infiniband(uses, info.failed_probes)):
        found.append(Finding("warning", [use["host"] for use in uses if use["ports"]], *unused))
    if info.failed_probes:
        problem = f"a better network was passed over: {info.failed_probes[0]}."
        found.append(Finding("warning", [], problem, "Repair it, or name another in --network-interface."))
    for link in report["links"]:  # numbers until now, since hosts may share a name
        link |= {end: report["hosts"][link[end]]["name"] for end in ("from", "to")}
    return report | _verdict(found) if info.rank == 0 else None


def for_failed_start(place: Placement, error: ValueError) -> Facts:
    problem, _, fix = str(error).rpartition("\n")
    return _blank(place) | _verdict([Finding("fault", [], problem or "the job cannot start.", fix)])


def _blank(job: Placement | rendezvous.JobInfo) -> Facts:
    unknown: Facts = {"transport": None, "rdma": False, "hosts": [], "links": []}
    return {"format": _FORMAT, "launcher": job.launcher, "size": job.size, **unknown}


def _verdict(found: list[Finding]) -> Facts:
    ok = all(each.level != "fault" for each in found)
    return {"findings": [each._asdict() for each in found], "ok": ok}


def _gather_facts(info: rendezvous.JobInfo) -> Facts:
    # Also a barrier: a rank that still imports torch would slow a measurement.
    ranks, leader = info.exchange("doctor/ranks", facts.of_rank(info)), info.rank in info.leaders
    measured = info.exchange("doctor/links", links.measure(info) if leader and info.hosts[1:] else [])
    hosts = info.exchange("doctor/hosts", facts.of_host(info) if leader else None)
    return {
        "hosts": [{**hosts[host[0]], "ranks": [ranks[rank] for rank in host]} for host in info.hosts],
        "links": sorted((link for each in measured for link in each), key=itemgetter("from", "to")),
    }


def _can_train(hosts: list[Facts]) -> bool:
    versions = {(host["versions"]["rondel"], host["versions"]["torch"]) for host in hosts}
    return len(versions) == 1 and not any(rank["torch_error"] for host in hosts for rank in host["ranks"])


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


def _try_gpus() -> Facts:
    import rondel.torch as hvd
    from rondel.doctor import gpus

    hvd.init()
    try:
        return gpus.try_allreduce()
    finally:
        hvd.shutdown()
