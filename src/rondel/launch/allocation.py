"""Chooses a job's hosts and slots, from the flags or the allocation that the launcher finds itself in."""

import os
import re
import subprocess
import sys
from argparse import Namespace

from rondel.bootstrap import placement
from rondel.launch import hosts
from rondel.launch.flags import UsageError
from rondel.launch.hosts import Host
from rondel.text.messages import say


def slots(options: Namespace, slurm: list[Host]) -> list[Host]:
    """Every slot that the job may use."""
    each = _ranks_per_host(options)
    if options.hosts is None and options.hostfile is None:
        listed = _allocated(options.num_proc, each, slurm)
    else:
        listed = _listed(options)
    if nodes := options.nnodes or int(bool(options.standalone)):
        if len(listed := hosts.merge(listed)) < nodes:
            raise UsageError(f"--nnodes {nodes} needs more hosts than {len(listed)}. Name them with -H.")
        listed = listed[:nodes]
    return _with_slots(listed, each)


def rank_hosts(options: Namespace, slurm: list[Host]) -> list[str]:
    """The host of each rank."""
    listed = slots(options, slurm)
    names = hosts.fill(listed, options.num_proc)
    # LSF counts cores, so filling the hosts in order would crowd all ranks onto the first.
    if _lsf() and not slurm and options.hosts is None and options.hostfile is None:
        return hosts.spread(listed, len(names))
    return names


def _ranks_per_host(options: Namespace) -> int | None:
    asked = options.nproc_per_node
    if asked in ("gpu", "auto"):
        count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
        if gpus := int(subprocess.check_output(count, stdin=subprocess.DEVNULL, timeout=300).split()[-1]):
            return gpus
        if asked == "gpu":
            raise UsageError("--nproc-per-node gpu: torch finds no GPU on this machine. Give a number.")
    return len(os.sched_getaffinity(0)) if asked in ("cpu", "auto") else asked


def _with_slots(listed: list[Host], each: int | None) -> list[Host]:
    return [Host(host.name, each) for host in hosts.merge(listed)] if each else listed


def _listed(options: Namespace) -> list[Host]:
    default = options.slots_per_host or 1
    try:
        if options.hosts is not None:
            listed = hosts.parse_list(options.hosts, default)
        else:
            listed = hosts.parse_file(hosts.read_text(options.hostfile), default)
        if not listed:
            raise ValueError("names no host.")
    except ValueError as error:
        raise UsageError(f"{options.hostfile or '-H'}: {error}") from None
    return listed


def _lsf() -> list[Host]:
    return hosts.parse_list(re.sub(r"(\S+)\s+(\d+)", r"\1:\2", os.environ.get("LSB_MCPU_HOSTS", "")))


def _allocated(size: int | None, each: int | None, slurm: list[Host]) -> list[Host]:
    allocation = _with_slots(slurm or _lsf(), each)
    outer = placement.launched() if slurm else None
    if outer and outer.launcher == "srun" and outer.size > 1:  # each task would take the whole allocation
        if size is None:
            raise UsageError("srun has started several tasks already. Use either srun or rondel run.")
    elif allocation and sum(host.slots for host in allocation) >= (size or 0):
        return allocation
    elif len(allocation) > 1:
        say(f"the allocation has fewer than {size} tasks, so all ranks run on this host. -H spreads them.")
    if count := size or each:
        return [Host("localhost", count)]
    raise UsageError("say how many ranks to start, as in -np 4, or where, with -H or --hostfile.")
