"""One attempt at a job with a fixed set of ranks: when one fails, all end."""

import time

from rondel.errors import name_ranks
from rondel.launch import blame, hosts, reaper
from rondel.launch.agent_link import AgentLink
from rondel.launch.attempt import KILL_SECONDS, SUSPECT_SECONDS, Attempt
from rondel.launch.blame import Blame
from rondel.launch.job_spec import cores, identity, passed_on
from rondel.system import machine


def run(crew: Attempt) -> Blame:
    agents = crew.fleet.connect(crew.job.hosts)
    _start(crew, [agents[name] for name in crew.job.hosts])
    troubles = (crew.stranded, crew.interrupted, lambda: _deserters(crew), lambda: _hung(crew))
    crew.fleet.until(lambda: not crew.running or crew.failed or any(trouble() for trouble in troubles))
    if interrupted := crew.interrupted():
        return crew.wind_down(interrupted)
    return _conclude(crew)


def _start(crew: Attempt, homes: list[AgentLink]) -> None:
    job, master = crew.job, homes[0]
    if job.mpi_ranks:
        crew.start(0, master, {}, None)
        return
    network = crew.fleet.find_master(master, set(homes) - {master})
    environment = passed_on(job, remote=False)
    shares: dict[AgentLink, list[machine.Share]] = {}
    for link, slot in zip(homes, hosts.place([link.host for link in homes]), strict=True):
        if link not in shares:
            shares[link] = machine.share(link.facts["nodes"], slot.local_size, link.facts["quota"])
        cpus, threads = cores(job, shares[link][slot.local_rank], environment)
        if job.verbose:
            crew.output.say(f"rank {slot.rank} on {link.host}: CPUs {cpus or 'not bound'}")
        crew.start(slot.rank, link, identity(slot) | network[link] | threads, cpus)


def _deserters(crew: Attempt) -> list[int]:
    """Ranks that have ended, though others have since called `init`, which waits for every rank."""
    if not crew.exits:
        return []
    calls = crew.store.get([f"meetings/{rank}" for rank in crew.homes])
    most = max(calls.values(), default=0)
    return [rank for rank in crew.exits if calls.get(f"meetings/{rank}", 0) < most]


def _hung(crew: Attempt) -> bool:
    """The stall check of ranks that do not use rondel, and so have none of their own."""
    return (
        not crew.job.mpi_ranks
        and all(crew.homes[rank].idle >= crew.job.hang_time for rank in crew.running)
        and bool(crew.running)
        and not crew.store.get([f"meetings/{rank}" for rank in crew.homes])
    )


def _conclude(crew: Attempt) -> Blame:
    deadline = time.monotonic() + KILL_SECONDS
    cause = crew.store.get(["cause"]).get("cause")  # now: stopping the ranks sets off more of them
    deserters = [] if crew.failed else _deserters(crew)
    hung = not crew.failed and _hung(crew)
    if crew.failed:
        culprit = blame.named(cause, len(crew.homes))
        suspects = blame.suspects(crew.exits, crew.output.raised(), culprit)
        crew.stop(crew.running - suspects)
        crew.fleet.until(lambda: not suspects & (crew.running - crew.stranded()), SUSPECT_SECONDS)
    crew.stop(crew.running)
    crew.await_end(deadline - time.monotonic())
    crew.fleet.give_up_on_silent(KILL_SECONDS - 1)  # the ranks may have noticed a lost host first
    if stranded := crew.stranded():
        link = crew.homes[min(stranded)]
        there = name_ranks(rank for rank in stranded if crew.homes[rank] is link)
        return Blame(1, f"lost {link.host}, the host of {there}: {crew.fleet.lost[link]}")
    if deserters:
        who = f"rank {deserters[0]} on {crew.homes[deserters[0]].host}"
        return Blame(1, f"{who} exited with status 0 while other ranks wait for it in init().")
    if hung:
        return Blame(1, f"the job hung: no rank has computed or printed for {crew.job.hang_time:g} s.")
    if crew.job.mpi_ranks:
        return Blame(reaper.shell_status(crew.exits[0].code), crew.exits[0].note)
    names = [link.host for link in crew.homes.values()]
    return blame.judge(crew.exits, crew.output.raised(), cause, names)
