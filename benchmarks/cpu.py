"""Training steps with rondel.cpu.optimize on two ranks, beside plain DDP on Gloo.

Exits with 1 if a result is wrong.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import cpu_split
import rondel.cpu
import rondel.torch as hvd
import training
from cpu_models import LARGER
from models import TASKS
from rondel.bench import options
from rondel.bench.display import figure_text, table
from rondel.bench.runner import Runner, gather
from rondel.bench.timing import compare

MODELS = TASKS | LARGER
BF16 = "tuned hvd, bfloat16"
PARTS = ("steps", "split")
PEER, HVD, DDP, CEILING = "Gloo DDP", "tuned hvd", "tuned DDP", "tuned, no communication"


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", default=PARTS, help=f"any of {', '.join(PARTS)} (default: all)")
    add("--models", nargs="+", choices=MODELS, default=list(MODELS), help="default: all")
    add("--rounds", type=options.count, default=24, help="turns for each way; a third for long turns")
    add("--bfloat16", action="store_true", help="also tune with bfloat16 admitted, and time that")
    add("--folder", type=Path, help=argparse.SUPPRESS)  # given to the ranks
    add("--cores", type=int, nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"{min(unknown)!r} is not one of {', '.join(PARTS)}.")
    return args


def tune(name, rank, **options):
    task = MODELS[name]
    if rank == 0:
        print(f"{name}:", file=sys.stderr, flush=True)
    model = task.model()
    rondel.cpu.optimize(
        model, task.optimizer(model.parameters()), training.batch(task, rank, 0)[0], **options
    )
    return rondel.cpu.chosen(model)


def short_turn(run):
    """One step, since a step of a larger model is long enough to time."""
    run.barrier()
    start = time.perf_counter()
    run.step()
    return [time.perf_counter() - start]


def steps(name, arena, unbound, rounds, bfloat16):
    """The allocator's setting holds for the whole process, so the peer gains from it too."""
    choice = tune(name, arena.rank)

    def tuned(distribute, model, optimizer, choice=choice):
        return distribute(*rondel.cpu.optimize(model, optimizer, choice=choice))

    ways = [
        *((PEER, partial(training.with_ddp, group)) for group in (arena.gloo, unbound)),
        (HVD, partial(tuned, partial(training.with_horovod_api, hvd))),
        (DDP, partial(tuned, partial(training.with_ddp, None))),
        (CEILING, training.alone),
    ]
    tolerance = 1e-2 if name == "ResNet-18" else 1e-4  # there, rounding flips ReLUs in plain float32 too
    runs = [
        training.Training(way, MODELS[name], distribute, arena.rank, arena.size, arena.barrier, tolerance)
        for way, distribute in ways
    ]
    if bfloat16:  # cpu_bfloat16.py shows what its coarser gradients do to training
        coarse = partial(dict(ways)[HVD], choice=tune(name, arena.rank, bfloat16=True))
        runs.insert(
            -1, training.Training(BF16, MODELS[name], coarse, arena.rank, arena.size, arena.barrier, 0.5)
        )
    rondel.cpu.optimize(runs[-1].model, runs[-1].optimizer, choice=choice)
    turns = {
        (run.name, index): partial(short_turn, run) if name in LARGER else run.turn
        for index, run in enumerate(runs)
    }
    medians = compare(turns, max(1, rounds // 3) if name in LARGER else rounds, gather)
    for run in runs[:-1]:
        run.check(gather)
    return medians


def split(name, arena, rounds, folder):
    turns, check = cpu_split.ways(MODELS[name], arena, folder)
    medians = compare({(way, 0): turn for way, turn in turns.items()}, max(1, rounds // 3), gather)
    check()
    return medians


def milliseconds(title, times):
    rows = ([name, *(figure_text(each * 1e3) for each in row.values())] for name, row in times.items())
    return table(title, ["", *next(iter(times.values()))], rows)


def speedups(times):
    ways = [way for way in (HVD, DDP, BF16) if all(way in row for row in times.values())]
    speeds = {name: [row[PEER] / row[way] for way in ways] for name, row in times.items()}
    if set(TASKS) <= set(speeds):
        columns = zip(*map(speeds.get, TASKS), strict=True)
        speeds["geometric mean of the first three"] = list(map(geometric_mean, columns))
    rows = ([name, *(f"{each:.2f}x" for each in row)] for name, row in speeds.items())
    return table(f"Speed over {PEER}", ["", *ways], rows)


def measure(args):
    hvd.init()
    arena, text = Runner(args.rounds), []
    if "steps" in args.parts:
        unbound = training.unbound_gloo(args.cores)
        times = {name: steps(name, arena, unbound, args.rounds, args.bfloat16) for name in args.models}
        text += milliseconds("Training step, ms", times), speedups(times)
    if "split" in args.parts:
        times = {name: split(name, arena, args.rounds, args.folder) for name in args.models}
        text.append(milliseconds("Optimizer's update, ms", times))
    arena.close()
    if arena.rank == 0:
        print(*text, sep="\n")


def main():
    args = arguments()
    if args.folder:
        return measure(args)
    with tempfile.TemporaryDirectory(prefix="rondel-bench-", dir="/dev/shm") as folder:
        launch = [sys.executable, "-m", "rondel", "run", "-np", "2"]
        command = [*launch, sys.executable, __file__, *sys.argv[1:], "--folder", folder, "--cores"]
        command += map(str, os.sched_getaffinity(0))
        return subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}).returncode


if __name__ == "__main__":
    sys.exit(main())
