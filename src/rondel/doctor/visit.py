"""Runs the checks on all ranks, and assembles the report."""

from typing import Any

from rondel import banner, rendezvous
from rondel.doctor import facts, findings, links
from rondel.doctor.findings import Finding
from rondel.errors import HorovodInternalError, StartError

FORMAT = 1


def examine() -> dict[str, Any] | None:
    """Collective. Rank 0 gets the report. A StartError if the ranks cannot even meet."""
    meeting = rendezvous.meet()
    try:
        mine: dict[str, Any] = {"rank": facts.of_rank(meeting)}
        meeting.exchange("doctor/loaded", None)  # importing torch beside a measurement would spoil it
        if any(meeting.rank == ranks[0] for ranks in meeting.hosts):
            mine |= {"host": facts.of_host(meeting), "use": banner.network_use(meeting)}
            mine["links"] = links.measure(meeting) if len(meeting.hosts) > 1 else []
        told = meeting.exchange("doctor/facts", mine)
        leaders = [told[ranks[0]] for ranks in meeting.hosts]
        report = blank(meeting.launcher, meeting.size)
        report["links"] = sorted((link for each in leaders for link in each["links"]), key=_ends)
        report["hosts"] = [
            {**told[ranks[0]]["host"], "ranks": [told[rank]["rank"] for rank in ranks]}
            for ranks in meeting.hosts
        ]
        found = findings.draw(report)
        if len(
            {(host["versions"]["rondel"], host["versions"]["torch"]) for host in report["hosts"]}
        ) == 1 and not any(each["rank"]["torch_error"] for each in told):
            report["transport"], report["rdma"], error = _try_allreduce()
            if errors := [text for text in meeting.exchange("doctor/allreduce", error) if text]:
                fix = "Try RONDEL_TRANSPORT=gloo, to learn whether the transport or the network is at fault."
                found.insert(0, Finding("fault", [], f"a trial allreduce failed: {errors[0]}", fix))
        if len(leaders) > 1 and not report["rdma"]:
            uses = [each["use"] for each in leaders]
            if unused := banner.unused_infiniband(uses, meeting.failed_probes):
                found.append(Finding("warning", [use["host"] for use in uses if use["ports"]], *unused))
        if meeting.failed_probes:
            problem = f"a better network was passed over: {meeting.failed_probes[0]}."
            found.append(
                Finding("warning", [], problem, "Repair it, or name another in --network-interface.")
            )
        return conclude(report, found) if meeting.rank == 0 else None
    finally:
        meeting.close()


def blank(launcher: str, size: int) -> dict[str, Any]:
    unknown: dict[str, Any] = {"transport": None, "rdma": False, "hosts": [], "links": []}
    return {"format": FORMAT, "launcher": launcher, "size": size, **unknown}


def conclude(report: dict[str, Any], found: list[Finding]) -> dict[str, Any]:
    names = [host["name"] for host in report["hosts"]]
    return {
        **report,
        "links": [{**link, "from": names[link["from"]], "to": names[link["to"]]} for link in report["links"]],
        "findings": [finding._asdict() for finding in found],
        "ok": all(finding.level != "fault" for finding in found),
    }


def _ends(link: dict[str, Any]) -> tuple[int, int]:
    return link["from"], link["to"]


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
