"""Ways to train across a slow link, on two hosts of the test cluster: the time of a step, and what is learnt.

Needs root, as the cluster does, and Debian's dataset-fashion-mnist. Exits with 1 if replicas end up unequal.
"""

import argparse
import json
import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path

from hosts import CORES, links

PARTS = ("speed", "accuracy")
ROUND, OVERLAP = 32, 4
STEPS, SCORED_AT = 640, (32, 64, 128, 192, 288, 384, 512, 640)
TURN = 3  # steps, for a way that has no rounds
LIMIT, DDP = "no communication", "DDP on Gloo"
SCORED = {  # with its colour and dashes in the plot; DDP has the arithmetic of the first
    "rondel": ("#4d4d4d", "-"),
    "rondel, int8": ("#0b6fb8", "-"),
    "rondel, local steps": ("#5ab4e5", "-"),
    "rondel, local steps, int8, overlap": ("#009e73", "-"),
    "DDP, PowerSGD": ("#d55e00", "--"),
    "torch's post-local SGD": ("#cc79a7", "--"),
}


def ways(groups):
    """By name and variant: from a model and its optimizer to what the loop uses in their place."""
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer
    from torch.nn.parallel import DistributedDataParallel

    import rondel.torch as hvd
    from rondel.backend.hooks import Int8State, int8_hook
    from training import alone

    def horovod(compression, model, optimizer):
        return model, hvd.DistributedOptimizer(optimizer, compression=compression)

    def local(model, optimizer, **options):
        return model, hvd.LocalStepsOptimizer(optimizer, ROUND, model=model, **options)

    def ddp(group, model, optimizer, hook=None, state=lambda model: model.process_group, megabytes=None):
        model = DistributedDataParallel(
            model, process_group=group, gradient_as_bucket_view=True, bucket_cap_mb=megabytes
        )
        if hook:
            model.register_comm_hook(state(model), hook)
        return model, optimizer

    def low_rank(model):
        return powerSGD_hook.PowerSGDState(model.process_group, 4, start_powerSGD_iter=2)

    def post_local(group, model, optimizer):  # with one rank a host, it needs no DDP
        return model, PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(ROUND, ROUND - 1, group))

    int8, fp16 = hvd.Compression.int8, default_hooks.fp16_compress_hook
    found = {(LIMIT, 0): alone}
    for index, group in enumerate(groups):
        found[DDP, index] = partial(ddp, group)
        found["DDP, 1 MB buckets", index] = partial(ddp, group, megabytes=1)
        found["DDP, fp16 hook", index] = partial(ddp, group, hook=fp16)
        found["DDP, fp16 hook, 1 MB buckets", index] = partial(ddp, group, hook=fp16, megabytes=1)
        # In one bucket: with the default ones, this hook aborted the job on Gloo.
        found["DDP, PowerSGD", index] = partial(
            ddp, group, hook=powerSGD_hook.powerSGD_hook, state=low_rank, megabytes=100
        )
    return found | {
        ("torch's post-local SGD", 0): partial(post_local, groups[0]),
        ("rondel", 0): partial(horovod, hvd.Compression.none),
        ("rondel, fp16", 0): partial(horovod, hvd.Compression.fp16),
        ("rondel, int8", 0): partial(horovod, int8),
        ("DDP on rondel, int8 hook", 0): partial(ddp, None, hook=int8_hook, state=Int8State),
        ("DDP on rondel, int8 hook, 1 MB buckets", 0): partial(
            ddp, None, hook=int8_hook, state=Int8State, megabytes=1
        ),
        ("rondel, local steps", 0): local,
        ("rondel, local steps, int8", 0): partial(local, compression=int8),
        ("rondel, local steps, int8, overlap", 0): partial(local, compression=int8, overlap=OVERLAP),
    }


class Run:
    def __init__(self, runner, name, way, task, seed=0, tuned=False):
        import torch

        import learning
        import rondel.cpu

        torch.manual_seed(seed)
        self.runner, self.name, self.loss, self.model = runner, name, learning.loss, task.model()
        plain = task.optimizer(self.model.parameters())
        if tuned:  # only so that scoring takes less time
            example = task.data("train")[0][: task.batch]
            rondel.cpu.optimize(
                self.model, plain, example, choice=["keep_memory", "onednn_linear", "fused_optimizer"]
            )
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(plain, STEPS)
        self.forward, self.optimizer = way(self.model, plain)
        self.batches = learning.batches(task, seed, runner.rank, runner.size)

    def train(self, steps):
        for _ in range(steps):
            inputs, targets = next(self.batches)
            self.optimizer.zero_grad()
            self.loss(self.forward(inputs), targets).backward()
            self.optimizer.step()
            self.scheduler.step()

    def turn(self):
        """Local steps are timed over a whole round, which begins and ends with no exchange under way."""
        steps = ROUND if "local" in self.name else TURN
        self.train(steps == TURN)
        self.runner.barrier()
        start = time.perf_counter()
        self.train(steps)
        return [(time.perf_counter() - start) / steps]

    def finish(self):
        from rondel.bench.runner import gather
        from rondel.bench.timing import WrongResult

        if "local steps" in self.name:
            self.optimizer.synchronize()
        elif "post-local" in self.name:
            from torch.distributed.algorithms.model_averaging.utils import average_parameters

            average_parameters(self.model.parameters(), self.runner.gloo)
        sums = [param.double().sum().item() for param in self.model.parameters()]
        if self.name != LIMIT and any(each != sums for each in gather(sums)):
            raise WrongResult(f"{self.name} left the ranks with different weights.")


def speed(runner, results, link, *names):
    import learning
    import training
    from rondel.bench.runner import gather
    from rondel.bench.timing import compare

    found = ways([runner.gloo, training.unbound_gloo(CORES)])
    runs = {
        key: Run(runner, key[0], way, learning.TASKS["MLP"])
        for key, way in found.items()
        if key[0] in (names or key)
    }
    for run in runs.values():
        run.train(OVERLAP if "local" in run.name else 2)  # DDP forms its buckets, and PowerSGD starts
    seconds = compare({key: run.turn for key, run in runs.items()}, runner.rounds, gather)
    for run in runs.values():
        run.finish()
    results["seconds"][link] = seconds
    yield


def accuracy(runner, results, task_name, seeds, *names):
    import learning

    task, found = learning.TASKS[task_name], ways([runner.gloo])
    for seed in json.loads(seeds):
        for name in names or SCORED:
            scores = results["scores"].setdefault(task_name, {}).setdefault(name, {})
            if str(seed) in scores:
                continue
            run, curve = Run(runner, name, found[name, 0], task, seed, tuned=True), []
            for done, step in zip((0, *SCORED_AT), SCORED_AT, strict=False):
                run.train(step - done)
                if step == STEPS:
                    run.finish()
                if runner.rank == 0 and (task_name == "MLP" or step == STEPS):
                    curve.append(learning.evaluate(task, run.model))
            scores[str(seed)] = curve
            yield


def read(path):
    return json.loads(path.read_text()) if path.exists() else {"seconds": {}, "scores": {}}


def rank_main(part, path, rounds, *options):
    if part == "speed":  # the hosts share one machine, so each rank takes a core of it
        os.sched_setaffinity(0, [CORES[int(os.environ["HOROVOD_RANK"]) % len(CORES)]])
    import rondel.torch as hvd
    from rondel.bench.runner import Runner

    hvd.init()
    runner, results = Runner(int(rounds)), read(Path(path))
    for _ in globals()[part](runner, results, *options):
        if runner.rank == 0:
            Path(path).write_text(json.dumps(results))
    runner.close()


def measure(args):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from cluster import Cluster, Unavailable

    def launch(part, *options):
        command = [
            sys.executable,
            "-m",
            "rondel",
            "run",
            "--no-bind",
            "-H",
            "node1:1,node2:1",
            sys.executable,
        ]
        command += [Path(__file__).absolute(), "rank", part, args.results.absolute(), args.rounds, *options]
        cluster.run("node1", *command, *args.ways, env={"OMP_NUM_THREADS": "1"}, check=True, timeout=3600)

    try:
        with Cluster(slurm=False) as cluster:
            for link in links(cluster, args.links if "speed" in args.parts else ()):
                launch("speed", link)
            for task in args.tasks if "accuracy" in args.parts else ():
                launch("accuracy", task, json.dumps(args.seeds))
    except Unavailable as reason:
        sys.exit(str(reason))


def show(results):
    from rondel.bench.display import figure_text, table

    for link, seconds in results["seconds"].items():
        rows = [
            [name, figure_text(each * 1e3), f"{seconds.get(DDP, 0) / each:.2f}"]
            for name, each in seconds.items()
        ]
        print(table(f"A step of the MLP, {link}", ["", "ms", "speed over DDP"], rows))
    for task, scores in results["scores"].items():
        digits, rows = 3 if task == "transformer" else 2, []
        for name, curves in scores.items():
            ends = [curve[-1] for curve in curves.values()]
            rows.append(
                [name, f"{statistics.mean(ends):.{digits}f}", ", ".join(f"{end:.{digits}f}" for end in ends)]
            )
        what = "loss" if task == "transformer" else "accuracy in %"
        print(table(f"{task}: test {what} after {STEPS} steps", ["", "mean", "by seed"], rows))


def plot(results, path):
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter, ScalarFormatter

    styles = {**SCORED, DDP: ("#e69f00", "--")}
    figure = Figure((11.5, 4.8), layout="constrained")
    panels = figure.subplots(1, len(results["seconds"]), sharey=True, squeeze=False)[0]
    for axes, (link, seconds) in zip(panels, results["seconds"].items(), strict=True):
        for name, (colour, dashes) in styles.items():
            curves = results["scores"]["MLP"]["rondel" if name == DDP else name].values()
            times, means = (
                [step * seconds[name] for step in SCORED_AT],
                map(statistics.mean, zip(*curves, strict=True)),
            )
            axes.plot(times, [*means], dashes, color=colour, label=name, marker="o", markevery=[-1])
        axes.set(xscale="log", xlabel="seconds", ylim=(74, 89))
        axes.set_xticks([tick for tick in (1, 2, 5, 10, 20, 50, 100, 200) if tick < axes.get_xlim()[1]])
        axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        axes.set_title(link.replace("gbit", " Gb/s").replace("mbit", " Mb/s"), loc="left", weight="bold")
        axes.grid(color="0.92")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("test accuracy, %")
    panels[0].legend(frameon=False, loc="lower right", fontsize=9)
    note = f"{STEPS} steps of an MLP on Fashion-MNIST, on two hosts. Time is steps times the measured step."
    figure.supxlabel(note, fontsize=9, color="0.4")
    figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--parts", nargs="*", choices=PARTS, default=PARTS, help="none only shows the results"
    )
    parser.add_argument("--links", nargs="+", default=["1gbit", "100mbit"], help="rates, in tc's words")
    parser.add_argument("--rounds", type=int, default=5, help="timed turns of each way")
    parser.add_argument("--tasks", nargs="+", default=["MLP", "CNN", "transformer"], help="what is scored")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="of weights and batches")
    parser.add_argument("--ways", nargs="+", default=[], help="only these, named as in the tables")
    parser.add_argument("--results", type=Path, default="slow-links.json", help="scores that it has are kept")
    parser.add_argument("--plot", type=Path, help="draw the MLP's accuracy against time there")
    args = parser.parse_args()
    if args.parts:
        measure(args)
    show(results := read(args.results))
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    sys.exit(rank_main(*sys.argv[2:]) if sys.argv[1:2] == ["rank"] else main())
