"""One rank of the benchmark. Its folder holds plan.json, and gets report.json."""

import json
import sys
from functools import partial
from pathlib import Path

import torch

import memory
import real_horovod
import rondel.torch as hvd
import training
from models import TASKS
from rondel.bench.arena import Arena, gather
from rondel.bench.contenders import on_torch
from rondel.bench.options import KINDS
from rondel.bench.timing import compare

TRAINING_ROUNDS = 7  # for each round of collectives, since a turn is one sample


def steps(arena, model, gloo, horovod):
    ways = [
        ("no communication", training.alone),
        ("rondel hvd", partial(training.with_horovod_api, hvd)),
        ("rondel", partial(training.with_ddp, None)),
        *(("Gloo", partial(training.with_ddp, group)) for group in (arena.gloo, gloo)),
    ]
    runs = [
        training.Training(name, TASKS[model], way, arena.rank, arena.size, arena.barrier)
        for name, way in ways
    ]
    turns = {(run.name, index): run.turn for index, run in enumerate(runs)}
    if horovod:
        turns["Horovod", 0] = partial(horovod, model)
    medians = compare(turns, TRAINING_ROUNDS * arena.rounds, gather)
    for run in runs[1:]:
        run.check(gather)
    return [{"model": model, "library": name, "seconds": seconds} for name, seconds in medians.items()]


def main(folder):
    plan = json.loads((folder / "plan.json").read_text())
    torch.set_num_threads(1)
    costs = memory.measure(plan["sizes"][-1], plan["steps"]) if "memory" in plan["parts"] else None
    hvd.init()
    arena = Arena(plan["rounds"])
    door = {"allreduce": [lambda _, target: partial(hvd.allreduce_, target, op=hvd.Sum)]}
    arena.ways = {"rondel hvd": door, **arena.ways}
    for kind, binds in on_torch(gloo := training.unbound_gloo(plan["cores"])).items():
        arena.ways["Gloo"][kind] += binds
    horovod = plan["horovod"] and real_horovod.connect(folder, arena.rank, arena.barrier)
    if horovod:
        arena.guests["allreduce"] = {"Horovod": partial(horovod, "allreduce")}
    if "allreduce" in plan["parts"]:
        arena.measure("allreduce", plan["sizes"])
    for kind in KINDS[1:] if "collectives" in plan["parts"] else ():
        arena.measure(kind, plan["other_sizes"])
    models = (plan["models"] or TASKS) if "training" in plan["parts"] else ()
    arena.report |= {
        "training": [row for model in models for row in steps(arena, model, gloo, horovod)],
        "memory": costs,
    }
    arena.close()
    if arena.rank == 0:
        (folder / "report.json").write_text(json.dumps(arena.report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
