"""Calls of 4 bytes across the hosts of the test cluster, beside Gloo: time, CPU, bytes and threads.

CPU is that of all processes of all hosts, so it includes the monitors. Needs root, as the cluster does.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

LAYOUTS = ("1,1", "3,3,2", "6,5,5", "8,8,8", "11,11,10")
CALLS_A_TURN = 800  # over all ranks


def host_cpu():
    """Seconds of CPU so far: of all processes in this host's PID namespace, and of its monitor."""
    found = {True: 0, False: 0}
    for process in Path("/proc").glob("[0-9]*"):
        is_monitor = b"main()" in (process / "cmdline").read_bytes()
        found[is_monitor] += sum(
            int(each.read_text().split()[0]) for each in process.glob("task/*/schedstat")
        )
    return sum(found.values()) / 1e9, found[True] / 1e9


def bytes_between_hosts():
    """What this host's TCP connections to the others have carried so far, both ways, without headers."""
    own = os.environ["MASTER_ADDR"]
    text = subprocess.run(
        ["ss", "-tiH", "not", "dst", own], capture_output=True, text=True, check=True
    ).stdout
    return sum(map(int, re.findall(r"bytes_(?:sent|received):(\d+)", text)))


def rank_main(rank, size, is_first, rounds, path):
    import torch
    import torch.distributed as dist

    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    cores = sorted(os.sched_getaffinity(0))
    dist.init_process_group("rondel")
    one, got = torch.ones(1), torch.zeros(1)

    def allreduce(group):
        dist.all_reduce(got.copy_(one), group=group)
        return size

    def ring(group):
        works = dist.irecv(got, (rank - 1) % size, group), dist.isend(one, (rank + 1) % size, group)
        for work in works:
            work.wait()
        return 1

    def turn(call):
        """For one call: seconds; CPU of the host and of its monitor, and bytes; and this rank's CPU."""
        count = CALLS_A_TURN // size * (4 if call.func is ring else 1)
        dist.barrier()
        before = [bytes_between_hosts() if rank == 0 else 0, *host_cpu()] if is_first else [0, 0, 0]
        dist.barrier()
        start, own = time.perf_counter(), time.process_time()
        for _ in range(count):
            want = call()
        times = [time.perf_counter() - start, time.process_time() - own]
        assert got.item() == want
        dist.barrier()
        after = [*host_cpu(), bytes_between_hosts() if rank == 0 else 0] if is_first else [0, 0, 0]
        spent = [after[2] - before[0], after[0] - before[1], after[1] - before[2]]
        return [each / count for each in times + spent]

    ring(None)
    threads = len(os.listdir("/proc/self/task"))
    groups = [("rondel", None), ("Gloo", dist.new_group(backend="gloo"))]
    if size <= len(cores):  # Gloo counts at the better of free and bound threads
        os.sched_setaffinity(0, [cores[rank]])
        groups.append(("Gloo", dist.new_group(backend="gloo")))
    calls = [
        (kind.__name__, name, partial(kind, group)) for kind in (allreduce, ring) for name, group in groups
    ]
    calls += [("nothing", "", partial(lambda: got.item()))]
    samples = [[turn(call) for *_, call in calls] for _ in range(rounds + 1)][1:]
    dist.all_gather_object(everyone := [None] * size, (samples, threads))
    if rank == 0:
        table = torch.tensor([each for each, _ in everyone], dtype=torch.float64)  # rank, round, call, figure
        found = {"threads": max(threads for _, threads in everyone)}
        for index, (kind, name, _) in enumerate(calls[:-1]):
            own, idle = table[:, :, index], table[:, :, -1] / (4 if kind == "ring" else 1)
            columns = {
                "seconds": own[..., 0].amax(0),
                "CPU": (own - idle)[..., 3].sum(0) / size,  # less that of measuring
                "rank CPU": own[..., 1].mean(0),
                "head CPU": (own - idle)[0, :, 4],
                "bytes": (own - idle)[0, :, 2],
            }
            for figure, values in columns.items():
                key = f"{kind} {name} {figure}"
                found[key] = min(statistics.median(values.tolist()), found.get(key, float("inf")))
        Path(path).write_text(json.dumps(found))
    dist.destroy_process_group()


def host_main(first, count, size, rounds, path):
    """Forks its ranks, since importing torch in each would take minutes."""
    import torch.distributed  # noqa: F401

    import rondel.backend.start  # noqa: F401

    fork, ranks = multiprocessing.get_context("fork"), range(int(first), int(first) + int(count))
    given = [(rank, int(size), rank == ranks[0], int(rounds), path) for rank in ranks]
    processes = [fork.Process(target=rank_main, args=each) for each in given]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return any(process.exitcode for process in processes)


def measure(cluster, counts, rounds):
    path, running = cluster.directory / "found.json", []
    for index, (host, count) in enumerate(zip(cluster.hosts, counts, strict=False)):
        env = {"MASTER_ADDR": cluster.address["node1"], "MASTER_PORT": "29500", "OMP_NUM_THREADS": "1"}
        env |= {"GLOO_SOCKET_IFNAME": cluster.ethernet[host], "TORCH_CPP_LOG_LEVEL": "ERROR"}
        given = sum(counts[:index]), count, sum(counts), rounds, path
        running.append(cluster.start(host, sys.executable, __file__, "host", *given, env=env))
    for process in running:
        output = "".join(process.communicate(timeout=600))
        if process.returncode:
            sys.exit(output)
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=LAYOUTS, help="the ranks of each host, as in 8,8,8")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from cluster import Cluster, Unavailable
    from rondel.bench.display import figure_text, table

    try:
        with Cluster(slurm=False) as cluster:
            found = {
                each: measure(cluster, [*map(int, each.split(","))], args.rounds) for each in args.layouts
            }
    except Unavailable as reason:
        sys.exit(str(reason))

    def show(title, columns):
        rows = [
            [layout, *(figure_text(figures[key] * scale) for key, scale in columns.values())]
            for layout, figures in found.items()
        ]
        print(table(title, ["ranks", *columns], rows))

    for kind in ("allreduce", "ring"):
        figures = {"time": "seconds", "CPU a rank": "CPU"}.items()
        columns = {
            f"{label}: {name}": (f"{kind} {name} {figure}", 1e6)
            for label, figure in figures
            for name in ("rondel", "Gloo")
        }
        show(f"{kind}, µs", columns)
    columns = {"CPU of a rank, µs": "rank CPU", "CPU of the first host's monitor, µs": "head CPU"}
    columns = {label: (f"allreduce rondel {figure}", 1e6) for label, figure in columns.items()}
    show(
        "rondel's allreduce, to compare with simulation.py",
        columns | {"bytes at the sequencer": ("allreduce rondel bytes", 1), "most threads": ("threads", 1)},
    )


if __name__ == "__main__":
    sys.exit(host_main(*sys.argv[2:]) if sys.argv[1:2] == ["host"] else main())
