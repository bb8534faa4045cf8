"""Shares torch's threads out among ranks that a launcher has left on the same cores, as `srun` may."""

import os

import torch

from rondel.bootstrap.rendezvous import JobInfo
from rondel.system import machine
from rondel.text.messages import say


def share(info: JobInfo) -> None:
    """Collective. Any number of threads but torch's default, which is one for each core, stands."""
    cpus = os.sched_getaffinity(0)
    masks = info.exchange("cpus", sorted(cpus), info.host)
    sharers = [rank for rank in info.host if not cpus.isdisjoint(masks[rank])]
    if len(sharers) < 2 or os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS"):
        return
    nodes = machine.numa_nodes()
    if torch.get_num_threads() == (cores := sum(map(len, nodes))) > 1:
        threads = machine.share(nodes, len(sharers), machine.cpu_quota())[0].threads
        torch.set_num_threads(threads)
        if info.rank == 0:
            say(
                f"{len(sharers)} ranks share {cores} cores, so each uses {threads} "
                f"thread{'s' * (threads > 1)}. Set OMP_NUM_THREADS to choose."
            )
