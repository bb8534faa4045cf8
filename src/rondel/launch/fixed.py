"""One attempt at a job with a fixed set of ranks: when one fails, all end."""

import time

from rondel.errors import name_ranks
from rondel.launch import blame, hosts
from rondel.launch.agent_link import AgentLink
from rondel.launch.attempt import KILL_SECONDS, SUSPECT_SECONDS, Attempt
from rondel.launch.blame import Blame
from rondel.launch.job_spec import identity
from rondel.system.processes import shell_status


def run(attempt: Attempt) -> Blame:
    agents = attempt.pool.connect(attempt.job.hosts)
    _start(attempt, [agents[name] for name in attempt.job.hosts])
    troubles = (attempt.stranded, attempt.interrupted, lambda: _missed_init(attempt), lambda: _hung(attempt))
    attempt.pool.until(
        lambda: not attempt.running or attempt.failed or any(trouble() for trouble in troubles)
    )
    if interrupted := attempt.interrupted():
        return attempt.wind_down(interrupted)
    return _conclude(attempt)


def _start(attempt: Attempt, links: list[AgentLink]) -> None:
    job, master = attempt.job, links[0]
    if job.mpi_ranks:
        attempt.start(0, master, {}, None)
        return
    network = attempt.pool.find_master(master, set(links) - {master})
    for link, slot in zip(links, hosts.place([link.host for link in links]), strict=True):
        cpus, threads = attempt.cores(link, slot.local_rank, slot.local_size)
        if job.verbose:
            attempt.output.say(f"rank {slot.rank} on {link.host}: CPUs {cpus or 'not bound'}")
        attempt.start(slot.rank, link, identity(slot) | network[link] | threads, cpus)


def _missed_init(attempt: Attempt) -> list[int]:
    """Ranks that have ended, though others have since called `init`, which waits for every rank."""
    if not attempt.exits:
        return []
    calls = attempt.store.get([f"inits/{rank}" for rank in attempt.links])
    most = max(calls.values(), default=0)
    return [rank for rank in attempt.exits if calls.get(f"inits/{rank}", 0) < most]


def _hung(attempt: Attempt) -> Blame | None:
    """A monitor reports the hang of a job that uses rondel. For other jobs, the agents measure idleness."""
    limit = attempt.job.hang_time
    if (
        attempt.running
        and not attempt.job.mpi_ranks
        and all(attempt.links[rank].idle >= limit for rank in attempt.running)
        and not attempt.store.get([f"inits/{rank}" for rank in attempt.links])
    ):
        attempt.on_hung(limit)
    return attempt.hung


def _conclude(attempt: Attempt) -> Blame:
    deadline = time.monotonic() + KILL_SECONDS
    cause = attempt.cause()  # read now: stopping ranks sets off new errors
    missed_init = [] if attempt.failed else _missed_init(attempt)
    if attempt.failed:
        culprit = blame.named(cause, len(attempt.links))
        suspects = blame.suspects(attempt.exits, attempt.output.raised(), culprit)
        attempt.stop(attempt.running - suspects)
        attempt.pool.until(lambda: not suspects & attempt.alive(), SUSPECT_SECONDS)
    attempt.stop(attempt.running)
    attempt.await_end(deadline - time.monotonic())
    attempt.pool.give_up_on_silent(KILL_SECONDS - 1)  # the ranks may have noticed a lost host first
    if stranded := attempt.stranded():
        link = attempt.links[min(stranded)]
        there = name_ranks(rank for rank in stranded if attempt.links[rank] is link)
        return Blame(1, f"lost {link.host}, the host of {there}: {attempt.pool.lost[link]}")
    if missed_init:
        who = f"rank {missed_init[0]} on {attempt.links[missed_init[0]].host}"
        return Blame(1, f"{who} exited with status 0 while other ranks wait for it in init().")
    if attempt.hung:
        return attempt.hung
    if attempt.job.mpi_ranks:
        return Blame(shell_status(attempt.exits[0].code), attempt.exits[0].note)
    return attempt.judge(list(attempt.links), cause)
