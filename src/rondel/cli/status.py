"""`rondel status`: shows what each rank of the running jobs is doing."""

import argparse
import json
import socket
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from rondel.health import rank_status
from rondel.profile.verdicts import Profile
from rondel.text import tables
from rondel.text.messages import say

_JSON_VERSION = 1
_MAX_ROWS = 32
_EPILOG = """columns:
  step          the steps that the rank's optimizer has taken
  waiting       the share of the last 30 s that it spent waiting in rondel's calls
  now           its oldest unfinished call, and for whom that waits; or else running,
                stopped (by a signal), silent (it holds the GIL), left or unreachable
  <- straggler  the other ranks wait for this one

A job that runs with --profile also shows the split of its last 30 s, and what slows it.
From a Slurm login node: srun --jobid ID --overlap -N1 -n1 rondel status
The exit status is 1 if no job answers."""


def _profile(job: dict[str, Any]) -> Profile | None:
    summaries = {rank: status["profile"] for rank, status in enumerate(job["ranks"]) if status.get("profile")}
    return Profile(summaries, job["hosts"]) if summaries else None


def _as_json(job: dict[str, Any]) -> dict[str, Any]:
    verdict = profile.verdict() if (profile := _profile(job)) else None
    return {name: job.get(name) for name in ("id", "command", "launcher", "started")} | {
        "ranks": _ranks(job, profile),
        "verdict": verdict and {"cause": verdict.cause, "ranks": verdict.ranks, "text": verdict.text},
    }


def _ranks(job: dict[str, Any], profile: Profile | None) -> list[dict[str, Any]]:
    statuses, hosts = job["ranks"], job["hosts"]
    slow = set(rank_status.stragglers(statuses, hosts, profile.verdict().ranks if profile else None))
    waits = rank_status.awaited(statuses, hosts, 0)
    rows = []
    for rank, status in enumerate(statuses):
        row = {"rank": rank, "host": hosts[rank], "straggler": rank in slow, "call": None}
        row["split"] = profile and profile.split(rank)
        if rank in waits:
            call, holders = waits[rank]
            seconds = round(call["seconds"], 1)
            row["call"] = {"name": call["call"], "line": call["line"], "seconds": seconds}
            row["call"]["missing"] = holders if seconds >= 1 else []  # a younger call may be under way
        rows.append(row | {name: status[name] for name in ("state", "step", "waiting_share", "stack")})
    return rows


def _doing(row: dict[str, Any], missing: str) -> str:
    if not (call := row["call"]):
        return str(row["state"])
    text = f"{call['name']} at {call['line']}" + (" (pending)" if row["state"] != "waiting" else "")
    if call["missing"]:
        text += f", {call['seconds']:.0f} s for {missing}"
    return text


def describe(job: dict[str, Any], now: float, stacks: bool, every: bool) -> str:
    hosts, profile = job["hosts"], _profile(job)
    rows = _ranks(job, profile)
    waits = rank_status.awaited(job["ranks"], hosts, 0)
    names = {key: tables.who(ranks, hosts) for key, ranks in rank_status.by_call(waits).items()}
    missing = {rank: names[call["key"]] for rank, (call, _) in waits.items()}
    size, count = len(hosts), len(set(hosts))
    age = timedelta(seconds=max(0, round(now - job["started"])))
    lines = [
        f"{job['command']}: {size} rank{'s' * (size > 1)} on {count} host{'s' * (count > 1)}, "
        f"launcher {job['launcher']}, running for {age}, job {job.get('id')}"
    ]
    grain = 1 if every or size <= _MAX_ROWS else 10
    said = {
        row["rank"]: (
            "-" if row["step"] is None else str(row["step"]),
            "-" if row["waiting_share"] is None else f"{round(row['waiting_share'] * 100 / grain) * grain}%",
            _doing(row, missing.get(row["rank"], "")) + "  <- straggler" * row["straggler"],
        )
        for row in rows
    }
    if grain == 1:
        cells = [(str(rank), hosts[rank], *said[rank]) for rank in range(size)]
        lines += tables.align([("rank", "host", "step", "waiting", "now"), *cells])
    else:
        kept, more = tables.alike(said, _MAX_ROWS - 8)
        groups = [(tables.who(ranks, hosts), *words) for words, ranks in kept]
        lines += tables.align([("ranks", "step", "waiting", "now"), *groups])
        lines += [f"  and {more} more variants; --all lists every rank"] * bool(more)
        if slow := [row["rank"] for row in rows if row["straggler"]]:
            lines.append(f"The others wait for {tables.who(slow, hosts)}.")
    if profile:
        lines += ["The last 30 s:", *tables.align(profile.rows(every)), profile.verdict().text]
    elif any(row["straggler"] for row in rows):
        lines.append(
            "To tell slow loading from slow computing, start the job with --profile or RONDEL_PROFILE=1."
        )
    if stacks:
        lines += rank_status.describe_stacks(dict(enumerate(job["ranks"])), hosts, brief=False)
    return "\n".join(lines)


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rondel status",
        description="Show what each rank of your running jobs is doing. Run it on any host of a job.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "job",
        nargs="?",
        metavar="JOB",
        help="only the job with this id, or else with this text in its command",
    )
    parser.add_argument("--stacks", action="store_true", help="add each rank's Python stack")
    parser.add_argument(
        "--all", action="store_true", help=f"list each rank, also if there are over {_MAX_ROWS}"
    )
    parser.add_argument("--json", action="store_true", help="print the same as one JSON object")
    options = parser.parse_args(argv)
    jobs = []
    for name in rank_status.find():
        try:
            answer = rank_status.ask(name, options.stacks)
        except OSError as error:
            say(f"a job does not answer ({error}). It may be suspended.")
            continue
        if answer and answer["version"] != rank_status.PROTOCOL:
            say("a job runs another release of rondel. Use that release's `rondel status`.")
        elif answer:
            jobs += answer["jobs"]
    jobs.sort(key=lambda job: job["started"])
    running = ", ".join(f"{job.get('id')} ({job['command']})" for job in jobs)
    if (wanted := options.job) is not None:
        jobs = [job for job in jobs if job.get("id") == wanted] or [j for j in jobs if wanted in j["command"]]
    if options.json:
        print(json.dumps({"version": _JSON_VERSION, "jobs": [*map(_as_json, jobs)]}))
    elif jobs:
        text = "\n\n".join(describe(job, time.time(), options.stacks, options.all) for job in jobs)
        encoding = sys.stdout.encoding or "utf-8"  # a job's arguments and paths need not fit this locale
        print(text.encode(encoding, "backslashreplace").decode(encoding))
    elif running:
        say(f"no job matches {wanted!r}. These run here: {running}")
    else:
        say(
            f"no job of yours answers on {socket.gethostname()}. Run this on one of the job's hosts; "
            "under Slurm: srun --jobid ID --overlap -N1 -n1 rondel status"
        )
    return 0 if jobs else 1
