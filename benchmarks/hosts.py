"""rondel across hosts beside flat Gloo, on the test cluster: times, CPU and bytes on the wire.

Needs root, as the cluster does. Exits with 1 if a result is wrong.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path

PARTS = ("allreduce", "training", "collectives")
COUNT = 25_000_000  # of float32
TRAINING_ROUNDS = 5  # for each round, since the steps differ by less than one turn does from the next
CORES = sorted(os.sched_getaffinity(0))


def allreduce(runner, hvd, rounds):
    import torch
    import torch.distributed as dist

    from rondel.bench.runner import gather
    from rondel.bench.timing import WrongResult, compare

    counters = Path("/sys/class/net", runner.report["interface"], "statistics")
    tensor, traffic = torch.empty(COUNT), {}
    ways = {
        "rondel": partial(hvd.allreduce_, tensor, op=hvd.Sum),
        "Gloo": partial(dist.all_reduce, tensor, group=runner.gloo),
    }

    def on_wire():
        runner.barrier()
        total = sum(int((counters / name).read_text()) for name in ("rx_bytes", "tx_bytes"))
        runner.barrier()
        return total

    def turn(name):
        tensor.fill_(runner.rank)
        before, start = on_wire(), time.perf_counter()
        ways[name]()
        seconds, traffic[name] = time.perf_counter() - start, on_wire() - before
        if not (tensor == sum(range(runner.size))).all():
            raise WrongResult(f"{name} gave rank {runner.rank} a wrong sum.")
        return [seconds]

    return {
        "seconds": compare({(name, 0): partial(turn, name) for name in ways}, rounds, gather),
        "bytes": traffic,
    }


def training(runner, hvd, rounds):
    import training
    from models import TASKS
    from rondel.bench.runner import gather
    from rondel.bench.timing import compare

    ways = [
        ("alone", training.alone),
        ("rondel", partial(training.with_horovod_api, hvd)),
        ("rondel DDP", partial(training.with_ddp, None)),
        *(("Gloo", partial(training.with_ddp, each)) for each in (runner.gloo, training.unbound_gloo(CORES))),
    ]
    found = {}
    for model, task in TASKS.items():
        runs = [
            training.Training(name, task, way, runner.rank, runner.size, runner.barrier) for name, way in ways
        ]
        found[model] = compare(
            {(run.name, index): run.turn for index, run in enumerate(runs)}, rounds, gather
        )
        for run in runs[1:]:
            run.check(gather)
    return found


def collectives(runner, hvd, rounds, subset):
    import collective_matrix
    import training

    groups = {("rondel", 0): None, ("Gloo", 0): runner.gloo, ("Gloo", 1): training.unbound_gloo(CORES)}
    return collective_matrix.measure(runner, groups, rounds, **json.loads(subset))


def rank_main(part, rounds, path, *options):
    # The hosts share one machine, so each rank takes a core of it.
    os.sched_setaffinity(0, [CORES[int(os.environ["HOROVOD_RANK"]) % len(CORES)]])
    import rondel.torch as hvd
    from rondel.bench.runner import Runner

    hvd.init()
    runner = Runner(rounds)
    found = globals()[part](runner, hvd, int(rounds), *options)
    if runner.rank == 0:
        Path(path).write_text(json.dumps(found))
    runner.close()


def measure(cluster, part, hosts, rounds, *options):
    path = cluster.directory / "found.json"
    command = [sys.executable, "-m", "rondel", "run", "--no-bind", "-H", hosts, sys.executable, __file__]
    command += ["rank", part, rounds, path, *options]
    cluster.run("node1", *command, env={"OMP_NUM_THREADS": "1"}, check=True, timeout=900)
    return json.loads(path.read_text())


def links(cluster, rates):
    from cluster import Unavailable

    for rate in rates:
        with contextlib.ExitStack() as stack:
            try:
                for host in ("node1", "node2") if rate != "unshaped" else ():
                    stack.enter_context(cluster.shaped(host, rate=rate))
            except Unavailable as reason:
                print(f"{rate} is left out: {reason}")
                continue
            yield rate


def report(cluster, args):
    """Prints tables, and yields the name and the value of each ratio."""
    from rondel.bench.display import figure_text, table

    def show(title, header, rows):
        print(table(title, header, ([row[0], *map(figure_text, row[1:])] for row in rows)), flush=True)

    for link in links(cluster, args.links):
        if "allreduce" in args.parts:
            found = measure(cluster, "allreduce", "node1:2,node2:2", args.rounds // 3 + 1)
            seconds, sent = found["seconds"], found["bytes"]
            rows = [[name, seconds[name] * 1e3, sent[name] / 1e6] for name in seconds]
            show(f"100 MB allreduce, 2 hosts x 2 ranks, {link}", ["", "ms", "MB on the wire"], rows)
            yield f"bytes on the wire over flat Gloo's, {link}", sent["rondel"] / sent["Gloo"]
            yield f"allreduce speed over flat Gloo's, {link}", seconds["Gloo"] / seconds["rondel"]
        if "training" in args.parts:
            found = measure(cluster, "training", "node1:1,node2:1", args.rounds * TRAINING_ROUNDS)
            header = ["", "no communication", "rondel: DistributedOptimizer", "rondel: DDP", "Gloo: DDP"]
            rows = [[model, *(each * 1e3 for each in row.values())] for model, row in found.items()]
            show(f"Training step in ms, 2 hosts x 1 rank, {link}", header, rows)
            for model, row in found.items():
                yield f"{model}: speed over DDP on Gloo, {link}", row["Gloo"] / row["rondel"]
    if "collectives" in args.parts:
        subset = json.dumps({name: getattr(args, name) for name in ("kinds", "dtypes", "ops", "sizes")})
        for link in links(cluster, args.links[:1]):
            rows = measure(cluster, "collectives", args.hosts, args.rounds // 5 or 1, subset)
            header = ["", "rondel, ms", "Gloo, ms", "speed", "CPU", "bytes"]
            title = f"Collectives on {args.hosts}, {link}; the last three are rondel's over Gloo's"
            show(title, header, [[" ".join(map(str, case)), *figures] for case, *figures in rows])
            speeds = {}
            for (kind, *_, size), _, _, speed, *_ in rows:
                speeds.setdefault(f"{kind} of {size} B", []).append(speed)
            for name, found in speeds.items():
                yield f"{name}: median speed over Gloo's", statistics.median(found)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", default=PARTS, help="what to measure")
    parser.add_argument("--links", nargs="+", default=["unshaped", "1gbit"], help="rates, in tc's words")
    parser.add_argument("--rounds", type=int, default=15, help="turns for each library")
    subset = parser.add_argument_group("collectives", "This part runs on the first of the links.")
    subset.add_argument("--hosts", default="node1:1,node2:1", help="ranks on each of node1 to node3")
    subset.add_argument("--kinds", nargs="+", help="such as all_reduce or send")
    subset.add_argument("--dtypes", nargs="+", help="such as bfloat16")
    subset.add_argument("--ops", nargs="+", help="such as SUM or BXOR")
    subset.add_argument("--sizes", nargs="+", type=int, help="in bytes")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"{min(unknown)!r} is not one of {', '.join(PARTS)}.")
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from cluster import Cluster, Unavailable
    from rondel.bench.display import table

    try:
        with Cluster(slurm=False) as cluster:
            ratios = [[name, f"{ratio:.2f}"] for name, ratio in report(cluster, args)]
    except Unavailable as reason:
        sys.exit(str(reason))
    print(table("Ratios", ["", "ratio"], ratios))


if __name__ == "__main__":
    sys.exit(rank_main(*sys.argv[2:]) if sys.argv[1:2] == ["rank"] else main())
