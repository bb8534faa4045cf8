"""rondel across hosts beside flat Gloo, on the test cluster: bytes on the wire, times and control messages.

Needs root, as the cluster does. Exits with 1 if a result is wrong.
"""

import argparse
import contextlib
import json
import os
import sys
import time
from functools import partial
from pathlib import Path

PARTS = ("allreduce", "training", "control")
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


def control(runner, hvd, rounds):
    """For each kind of call, the messages and bytes that one host exchanges with rank 0's."""
    import torch

    from rondel.runtime import job

    def step_of(tensors):
        params = [torch.zeros(1, requires_grad=True) for _ in range(tensors)]
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(params))
        return lambda: (optimizer.zero_grad(), torch.cat(params).sum().backward(), optimizer.step())

    many = [torch.zeros(1) for _ in range(200)]
    calls = {
        "allreduce": partial(hvd.allreduce_, many[0]),
        "allreduce of 200": partial(hvd.grouped_allreduce_, many),
        "step of 2": step_of(2),
        "step of 200": step_of(200),
    }
    hub, other, repeats, found = job.current.engine.log.hub, runner.size // 2, 4 * rounds, {}

    def counts():
        return torch.tensor([hub.messages[other], hub.bytes[other]] if hub else [0, 0])

    for name, call in calls.items():
        call()
        before = counts()
        for _ in range(repeats):
            call()
        found[name] = ((counts() - before) / repeats).tolist()
    return found


def rank_main(part, rounds, path):
    # The hosts share one machine, so each rank takes a core of it.
    os.sched_setaffinity(0, [CORES[int(os.environ["HOROVOD_RANK"]) % len(CORES)]])
    import rondel.torch as hvd
    from rondel.bench.runner import Runner

    hvd.init()
    runner = Runner(rounds)
    found = globals()[part](runner, hvd, int(rounds))
    if runner.rank == 0:
        Path(path).write_text(json.dumps(found))
    runner.close()


def measure(cluster, part, hosts, rounds):
    path = cluster.directory / "found.json"
    command = [sys.executable, "-m", "rondel", "run", "--no-bind", "-H", hosts, sys.executable, __file__]
    cluster.run(
        "node1", *command, "rank", part, rounds, path, env={"OMP_NUM_THREADS": "1"}, check=True, timeout=900
    )
    return json.loads(path.read_text())


def projection(hosts, each):
    """Puts one small allreduce of every rank through the real hubs' batches and matcher, with no network."""
    from rondel.runtime.hub import Batch
    from rondel.runtime.matcher import Matcher

    from rondel.runtime import events

    spec = "allreduce", {"op": "Average"}, (("float32", "cpu", (1,)),)
    entry, ranks = events.encode(events.POST, (None, "allreduce", "loss"), spec), range(hosts * each)
    host, root, matcher = Batch(ranks[:each], False), Batch(ranks, True), Matcher(ranks)
    for batch, members in ((host, ranks[:each]), (root, ranks)):
        for rank in members:
            batch.add(rank, entry)
    up, down, start = len(host.take()), len(root.take()), time.process_time()
    for rank in ranks:
        matcher.feed(rank, events.decode(entry))
    seconds = time.process_time() - start
    return [f"{hosts} x {each}", 2 * (hosts - 1), up + down, (hosts - 1) * (up + down), seconds * 1e3]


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
    if "control" in args.parts:
        found = {n: measure(cluster, "control", f"node1:{n},node2:{n}", args.rounds) for n in (1, 3)}
        header = ["", *(f"{what}, {n} a host" for n in found for what in ("messages", "bytes"))]
        rows = [[name, *found[1][name], *found[3][name]] for name in found[1]]
        show("Control traffic of one host, both ways, by tensors in a call and ranks on a host", header, rows)
        header = ["hosts x ranks", "messages at rank 0", "bytes a host", "bytes at rank 0", "ms to match"]
        show("Projected for one allreduce", header, [projection(*shape) for shape in ((128, 8), (16, 64))])
        # A host that waits says so, which can double its count of messages.
        yield "control messages, 3 ranks a host over 1", rows[0][3] / rows[0][1]
        yield "control messages, 200 tensors over 2", rows[3][1] / rows[2][1]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", default=PARTS, help="what to measure")
    parser.add_argument("--links", nargs="+", default=["unshaped", "1gbit"], help="rates, in tc's words")
    parser.add_argument("--rounds", type=int, default=15, help="turns for each library")
    parser.add_argument("--strict", action="store_true", help="has no effect: a wrong result always fails")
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
