"""How far the allreduce is from memory bandwidth, and how costs grow with ranks and with parameters."""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial

import torch
import torch.distributed as dist

import rondel.backend  # noqa: F401
import rondel.torch as hvd
import training
from models import TASKS, autoencoder
from rondel.bench.display import figure_text, size_text, table
from rondel.bench.runner import gather
from rondel.bench.timing import compare
from rondel.bench.workloads import Workload


def allreduce_times(size, rounds, gloo):
    load = Workload("allreduce", size, hvd.rank(), hvd.size())
    turns = {
        "rondel": load.timer(
            "rondel", lambda _, array: partial(hvd.allreduce_, array, op=hvd.Sum), hvd.barrier
        ),
        "Gloo": load.timer("Gloo", lambda _, array: partial(dist.all_reduce, array, group=gloo), hvd.barrier),
    }
    array = torch.zeros(size // 4)

    def limit():  # the least that any allreduce does: each rank reads and writes its array once
        array.fill_(1)
        hvd.barrier()
        start = time.perf_counter()
        array.add_(1)
        hvd.barrier()
        return [time.perf_counter() - start]

    turns |= {"limit": limit} if size >= 1 << 20 else {}
    return compare({(name, 0): turn for name, turn in turns.items()}, rounds, gather)


def cpu_times(rounds, gloo):
    """The mean over ranks of the CPU time, in all threads, for one allreduce of 4 B."""
    array, spent = torch.zeros(1), {"rondel": [], "Gloo": []}
    for _ in range(rounds):
        for name, group, calls in (("rondel", None, 200), ("Gloo", gloo, 20)):
            hvd.barrier()
            start = time.process_time()
            for _ in range(calls):
                dist.all_reduce(array, group=group)
            spent[name].append((time.process_time() - start) / calls)
    everyone = gather(spent)
    return [
        statistics.median(map(statistics.mean, zip(*(each[name] for each in everyone), strict=True)))
        for name in spent
    ]


def step_times(rounds):
    """Ten autoencoders in a row. run.py times one."""
    task = TASKS["autoencoder"]._replace(
        model=lambda: torch.nn.Sequential(*(autoencoder() for _ in range(10)))
    )
    ways = {"limit": training.barrier_only, "rondel": partial(training.with_horovod_api, hvd)}
    runs = [
        training.Training(name, task, way, hvd.rank(), hvd.size(), hvd.barrier) for name, way in ways.items()
    ]
    medians = compare({(run.name, 0): run.turn for run in runs}, rounds, gather)
    runs[1].check(gather)
    count = sum(param.numel() for param in runs[0].model.parameters())
    limit, ours = medians["limit"] * 1e3, medians["rondel"] * 1e3
    return [f"{count:,}", figure_text(limit), figure_text(ours), f"{limit / ours:.0%}"]


def rank_main(rank, ranks, folder, rounds, results):
    torch.set_num_threads(1)
    if ranks <= len(cores := sorted(os.sched_getaffinity(0))):
        os.sched_setaffinity(0, [cores[rank]])
    dist.init_process_group("rondel", f"file://{folder}/store", rank=rank, world_size=ranks)
    hvd.init()
    os.sched_setaffinity(0, cores)  # Gloo's threads may use any core
    gloo = dist.new_group(backend="gloo")
    if ranks <= len(cores):
        os.sched_setaffinity(0, [cores[rank]])
    cpu = cpu_times(rounds, gloo)
    sizes = [4] + [16 << 20] * (ranks <= 16) + [100_000_000] * (ranks == 2)
    found = {size: allreduce_times(size, rounds, gloo) for size in sizes}
    steps = [step_times(3 * rounds)] if ranks == 2 else []
    hvd.shutdown()
    dist.destroy_process_group()
    if rank == 0:
        results.put((found, cpu, steps))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8, 16, 32])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    results, calls, cpus, steps = torch.multiprocessing.get_context("fork").SimpleQueue(), [], [], []
    for ranks in args.ranks:
        with tempfile.TemporaryDirectory() as folder:
            given = ranks, folder, args.rounds if ranks == 2 else (args.rounds + 1) // 2, results
            torch.multiprocessing.start_processes(rank_main, given, ranks, start_method="fork")
        found, (ours, theirs), more = results.get()
        cpus.append([str(ranks), figure_text(ours * 1e6), figure_text(theirs * 1e6), f"{ours / theirs:.2f}"])
        steps += more
        for size, times in found.items():
            cells = [
                figure_text(times[name] * 1e6) if name in times else ""
                for name in ("rondel", "Gloo", "limit")
            ]
            ratio = f"{times['rondel'] / times['limit']:.1f}" if "limit" in times else ""
            calls.append((size, [size_text(size), str(ranks), *cells, ratio]))
    header = ["size", "ranks", "rondel", "Gloo", "memory limit", "rondel / limit"]
    rows = [row for _, row in sorted(calls, key=lambda call: call[0])]
    print(table(f"Allreduce on {len(os.sched_getaffinity(0))} cores, µs", header, rows))
    print(
        table("CPU a rank for a 4 B dist.all_reduce, µs", ["ranks", "rondel", "Gloo", "rondel / Gloo"], cpus)
    )
    if steps:
        print(table("Training step on 2 ranks, ms", ["parameters", "barrier only", "rondel", "speed"], steps))


if __name__ == "__main__":
    main()
