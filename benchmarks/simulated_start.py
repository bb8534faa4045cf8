"""What `init` and `commit()` cost a rank and the store, as a job grows to 128 hosts of 8.

A simulated rank is a thread that runs the real start-up and the real commit, over real sockets. A host is a
loopback address and the real relay. Only the launcher, the host's identity and the health checks are stood in
for. With --real, jobs on the test cluster are counted in the same way, which needs root.
"""

import argparse
import contextlib
import gc
import json
import os
import queue
import random
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path
from unittest.mock import patch

from rondel.net import wire

COMMITS = 2
ROLES = ("rank", "host's first rank", "rank 0")  # rank 0 writes the checkpoint


@contextlib.contextmanager
def metered():
    """Yields, for each thread, a count of the messages and bytes that it receives."""
    counts = defaultdict(Counter)
    receive, receive_ready = wire.Channel.receive, wire.Channel.receive_ready

    def count(message):
        if message is not None:
            counts[threading.current_thread()].update(messages=1, bytes=len(wire.frame(b"")) + len(message))
        return message

    with (
        patch.object(wire.Channel, "receive", lambda *arguments: count(receive(*arguments))),
        patch.object(wire.Channel, "receive_ready", lambda channel: [*map(count, receive_ready(channel))]),
    ):
        yield counts


def spent(counts, *threads):
    """So far, by these threads together."""
    seconds = sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)
    return sum((counts[thread] for thread in threads), Counter(cpu_ms=seconds * 1000))


def difference(after, before, times=1):
    return {name: (after[name] - before[name]) / times for name in ("cpu_ms", "messages", "bytes")}


def run_rank(counts, init, folder, barrier):
    """What one rank, real or simulated, spends on `init`, which returns its job, and on one commit."""
    import numpy as np
    import torch

    from rondel.elastic.checkpointer import Checkpointer
    from rondel.elastic.signals import GracefulStop
    from rondel.elastic.torch_state import TorchState

    before = spent(counts, threading.current_thread())
    job = init()
    threads = threading.current_thread(), job.engine._progress
    costs = {"init": difference(spent(counts, *threads), before)}
    if server := job.info.server:
        costs["store"] = difference(spent(counts, server._thread), Counter())
    barrier(job)
    state = TorchState(step=0)
    state._job_checkpointer = checkpointer = Checkpointer(Path(folder), GracefulStop(), state)
    checkpointer.open()
    state.commit()
    before = spent(counts, *threads)
    for _ in range(COMMITS):
        random.random(), np.random.random(), torch.rand(1)  # the worst case: only changed generators are sent
        state.commit()
    costs["commit"] = difference(spent(counts, *threads), before, COMMITS)
    checkpointer.close()
    barrier(job)
    return costs


def summarize(costs, ranks_per_host):
    """From the costs of all ranks: the median rank of each role, and the store."""
    by_role = [
        [each for rank, each in enumerate(costs) if rank % ranks_per_host] or costs[-1:],
        costs[ranks_per_host::ranks_per_host] or costs[:1],
        costs[:1],
    ]
    result = {
        phase: {
            role: {
                name: sorted(each[phase][name] for each in ranks)[len(ranks) // 2] for name in ranks[0][phase]
            }
            for role, ranks in zip(ROLES, by_role, strict=True)
        }
        for phase in ("init", "commit")
    }
    result["init"]["store"] = costs[0]["store"] | {"bytes_sent": sum(each["init"]["bytes"] for each in costs)}
    return result


class _Here(threading.local):
    """The simulated rank that this thread is."""

    host = place = job = None


class _NoHealth:
    def __init__(self, link, engine, nccl):
        self.inquire = engine.inquire


def _stand_ins(here, relays):
    """Patches that make a thread look like a process of its own, on a host of its own."""
    from rondel.agreement.server import Server
    from rondel.bootstrap.publishers import Publisher
    from rondel.system.network import Interface

    line, published = [], threading.Event()
    publisher = Publisher(
        "memory",
        lambda text: line.append(text) or published.set() or line.clear,
        lambda: published.wait() and line[0],
    )

    def hand_over(channel, config, links, relayed):
        if relayed:  # a host of one rank uses the first host's relay
            server = Server(config.hosts, config.names, config.first, relayed)
            thread = threading.Thread(target=server.run, daemon=True)
            relays.append((server, thread))
            thread.start()
        for link in links.values():
            link.close()

    def interfaces():
        address = f"127.1.{here.host // 250}.{here.host % 250 + 1}"
        return [Interface("eth0", address, "127.1.0.0/16", "ethernet", 10000, 1500)]

    replacements = {
        "socket.gethostname": lambda: f"node{(here.host or 0) + 1}",
        "os.posix_fallocate": lambda descriptor, _, size: os.ftruncate(descriptor, size),  # saves gigabytes
        "rondel.system.network.machine": lambda: f"{here.host:016x}",
        "rondel.system.network.interfaces": interfaces,
        "rondel.bootstrap.placement.launched": lambda: here.place,
        "rondel.bootstrap.publishers.choose": lambda *_: [publisher],
        "rondel.bootstrap.banner.say": lambda text: None,
        "rondel.health.monitor.dial_agent": lambda: True,
        "rondel.health.monitor.hand_over": hand_over,
        "rondel.runtime.monitor_client.Health": _NoHealth,
        "rondel.elastic.world.current": lambda: here.job,
        # The ranks take turns on one interpreter, which must not count as waiting long.
        "rondel.agreement.client.LONG_PATIENCE": 600,
        "rondel.runtime.engine._TICK": 5,
        "rondel.bootstrap.root_address.WARNING_SECONDS": 600,
    }
    variables = {"OMP_NUM_THREADS": "1", "RONDEL_TRANSPORT": "auto", "GLOO_SOCKET_IFNAME": ""}
    return [patch.dict(os.environ, variables), *(patch(name, new) for name, new in replacements.items())]


def measure(hosts, ranks_per_host):
    """`result[phase][role]` has the `cpu_ms`, and the `messages` and `bytes` received. It needs two hosts.

    The phases are "init" and "commit", and the roles are ROLES. "init" also has "store", with `bytes_sent`.
    """
    from rondel.bootstrap import placement, rendezvous
    from rondel.runtime import job

    size, here, relays, jobs = hosts * ranks_per_host, _Here(), [], []
    wire.allow_connections(1024 + 16 * size)
    everyone, results = threading.Barrier(size), queue.SimpleQueue()

    def init():
        here.job = job.start(rendezvous.meet())
        jobs.append(here.job)
        return here.job

    def simulate(rank):
        here.host, here.place = (
            rank // ranks_per_host,
            placement.Placement("srun", rank, size, ranks_per_host),
        )
        try:
            everyone.wait()
            results.put((rank, run_rank(counts, init, folder, lambda _: everyone.wait())))
            job = here.job
            job.engine.close()
            job.routes.close()
        except BaseException as error:
            results.put((rank, error))

    with contextlib.ExitStack() as stack:
        counts, folder = stack.enter_context(metered()), stack.enter_context(tempfile.TemporaryDirectory())
        for each in _stand_ins(here, relays):
            stack.enter_context(each)
        # Passing the GIL between cores, and collecting all ranks' garbage, are no cost of a real rank.
        stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        stack.callback(gc.enable)
        sys.setswitchinterval(10)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        gc.disable()
        threads = [threading.Thread(target=simulate, args=(rank,), daemon=True) for rank in range(size)]
        for thread in threads:
            thread.start()
        costs = {}
        while len(costs) < size:
            rank, costs[rank] = results.get()
            if isinstance(costs[rank], BaseException):
                raise costs[rank]
        for server, _ in relays:
            server.stop()
        for thread in threads + [thread for _, thread in relays]:
            thread.join()
        for each in jobs:
            each.info.close()
    return summarize([costs[rank] for rank in range(size)], ranks_per_host)


def rank_main(door, folder):
    import torch.distributed as dist

    import horovod.torch as hvd
    import rondel.backend.start  # noqa: F401
    from rondel.runtime import job

    def init():
        hvd.init() if door == "horovod" else dist.init_process_group("rondel")
        return job.current

    def barrier(joined):
        joined.engine.run(joined.group().call("barrier", None))
        threads.append(len(os.listdir("/proc/self/task")))

    threads = []
    with metered() as counts:
        costs = run_rank(counts, init, folder, barrier)
    Path(folder, f"{job.current.rank}.json").write_text(json.dumps(costs | {"threads": threads[0]}))


def measure_real(cluster, python, ranks_per_host, door):
    """As `measure`, for a job under srun on the three hosts. "threads" are those of the busiest rank."""
    size = len(cluster.hosts) * ranks_per_host
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        srun = ["srun", "--overcommit", "-N3", f"-n{size}", f"--distribution=plane={ranks_per_host}"]
        rank = [*python, "--hasty", Path(__file__).resolve(), "rank", door, folder]
        cluster.run("node1", *srun, *rank, env={"OMP_NUM_THREADS": "1"}, check=True)
        costs = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(size)]
    return summarize(costs, ranks_per_host) | {"threads": max(each["threads"] for each in costs)}


def rows(label, result):
    for phase in ("init", "commit"):
        for role, cost in result[phase].items():
            sent = f"{cost['bytes_sent']:,.0f}" if "bytes_sent" in cost else ""
            figures = f"{cost['cpu_ms']:.2f}", f"{cost['messages']:,.0f}", f"{cost['bytes']:,.0f}", sent
            yield [label, phase, role, *figures]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--hosts", nargs="*", type=int, default=[2, 8, 32, 128], help="to simulate")
    parser.add_argument("--ranks-per-host", type=int, default=8)
    parser.add_argument("--real", nargs="+", type=int, default=[], metavar="RANKS", help="on each of 3 hosts")
    args = parser.parse_args()
    from rondel.bench.display import table

    lines = []
    for hosts in args.hosts:
        lines += rows(f"{hosts} x {args.ranks_per_host}", measure(hosts, args.ranks_per_host))
    if args.real:
        sys.path.append(str(Path(__file__).parents[1] / "tests"))
        from cluster import Cluster

        with Cluster() as cluster, cluster.warm() as python:
            for count in args.real:
                lines += rows(f"3 x {count}", measure(3, count))
                for door in ("horovod", "backend"):
                    result = measure_real(cluster, python, count, door)
                    lines += rows(f"3 x {count}, real, {door}, {result['threads']} threads", result)
    columns = ["hosts x ranks", "phase", "at", "CPU ms", "messages in", "bytes in", "bytes out"]
    print(table("Start-up and commit", columns, lines))


if __name__ == "__main__":
    sys.exit(rank_main(*sys.argv[2:]) if sys.argv[1:2] == ["rank"] else main())
