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
from rondel.bench.libraries import torch_variants
from rondel.bench.options import KINDS
from rondel.bench.runner import Runner, gather
from rondel.bench.timing import compare

TRAINING_ROUNDS = 7  # for each round of collectives, since a turn is one sample


def steps(runner, model, gloo, horovod):
    ways = [
        ("barrier only", training.barrier_only),
        ("rondel hvd", partial(training.with_horovod_api, hvd)),
        ("rondel", partial(training.with_ddp, None)),
        *(("Gloo", partial(training.with_ddp, group)) for group in (runner.gloo, gloo)),
    ]
    runs = [
        training.Training(name, TASKS[model], way, runner.rank, runner.size, runner.barrier)
        for name, way in ways
    ]
    turns = {(run.name, index): run.turn for index, run in enumerate(runs)}
    if horovod:
        turns["Horovod", 0] = partial(horovod, model)
    medians = compare(turns, TRAINING_ROUNDS * runner.rounds, gather)
    for run in runs[1:]:
        run.check(gather)
    return [{"model": model, "library": name, "seconds": seconds} for name, seconds in medians.items()]


def main(folder):
    plan = json.loads((folder / "plan.json").read_text())
    torch.set_num_threads(1)
    costs = memory.measure(plan["sizes"][-1], plan["steps"]) if "memory" in plan["parts"] else None
    hvd.init()
    runner = Runner(plan["rounds"])
    door = {"allreduce": [lambda _, target: partial(hvd.allreduce_, target, op=hvd.Sum)]}
    runner.libraries = {"rondel hvd": door, **runner.libraries}
    for kind, binds in torch_variants(gloo := training.unbound_gloo(plan["cores"])).items():
        runner.libraries["Gloo"][kind] += binds
    horovod = plan["horovod"] and real_horovod.connect(folder, runner.rank, runner.barrier)
    external = {"Horovod": partial(horovod, "allreduce")} if horovod else {}
    if "allreduce" in plan["parts"]:
        runner.measure("allreduce", plan["sizes"], **external)
    for kind in KINDS[1:] if "collectives" in plan["parts"] else ():
        runner.measure(kind, plan["other_sizes"])
    models = (plan["models"] or TASKS) if "training" in plan["parts"] else ()
    runner.report |= {
        "training": [row for model in models for row in steps(runner, model, gloo, horovod)],
        "memory": costs,
    }
    runner.close()
    if runner.rank == 0:
        (folder / "report.json").write_text(json.dumps(runner.report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
