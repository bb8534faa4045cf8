"""What --profile and --check-numerics add to a training step, and whether memory grows."""

import argparse
import contextlib
import io
import itertools
import operator
import os
import random
import subprocess
import sys
import time
from statistics import median

import psutil
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import rondel.cpu
import rondel.torch as hvd
import training
from models import TASKS
from rondel.profile import clock
from rondel.runtime import job
from rondel.runtime.engine import Engine
from rondel.runtime.numerics import EVERY, Checker
from rondel.runtime.timed_engine import TimedEngine

WAYS = "off", "--profile", "--check-numerics", "off again"
TUNED = "keep_memory", "narrow_convolution", "vector_pooling", "fused_optimizer"


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", choices=TASKS, default="MNIST CNN")
    add("--door", choices=["horovod", "ddp"], default="horovod")
    add("--tuned", action="store_true", help="with rondel.cpu.optimize's kernels, which shorten the step")
    add("--rounds", type=int, default=200, help="turns for each way")
    add("--ranks", type=int, default=2)
    add("--memory", type=int, metavar="STEPS", help="instead, take so many tiny steps with both switches on")
    return parser.parse_args()


@contextlib.contextmanager
def switched(way):
    """The job has started with --profile, so the other ways take that off."""
    running = job.current
    engine, timer, run_cached = running.engine, clock.current, running.engine.run_cached
    if way != "--profile":
        engine.__class__, engine.run_cached, clock.current = Engine, engine.fast_path.run_cached, None
    checker = Checker(running.info, running.group()) if way == "--check-numerics" else None
    yield
    if checker:
        checker.close(None)
    engine.__class__, engine.run_cached, clock.current = TimedEngine, run_cached, timer


def cost(args):
    """The ways take short turns on one model, since separate jobs differ by more than a switch costs."""
    task, choice = TASKS[args.model], TUNED * args.tuned
    model = task.model()
    model, optimizer = rondel.cpu.optimize(model, task.optimizer(model.parameters()), choice=choice)
    hvd.broadcast_parameters(model.state_dict(), 0)
    if args.door == "ddp":
        dist.init_process_group("rondel")
        model, optimizer = training.with_ddp(None, model, optimizer)
    else:
        model, optimizer = training.with_horovod_api(hvd, model, optimizer)
    batches = [training.batch(task, hvd.rank(), step) for step in range(training.BATCHES)]
    loader = iter(DataLoader(batches, batch_size=None, sampler=itertools.cycle(range(len(batches)))))

    def step():
        start, (inputs, targets) = time.perf_counter(), next(loader)
        optimizer.zero_grad()
        task.loss(model(inputs), targets).backward()
        optimizer.step()
        return time.perf_counter() - start

    step()
    turns = {way: [] for way in WAYS}
    for number in range(args.rounds):
        for way in random.Random(number).sample(WAYS, len(WAYS)):
            with contextlib.redirect_stderr(io.StringIO()), switched(way):
                first, _, usual = step(), step(), step()
            turns[way].append(usual + (first - usual) / EVERY)  # the first step compares the replicas
    if hvd.rank() == 0:
        plain = turns.pop("off")
        print(f"{args.model}, {args.door}{', tuned' * args.tuned}: {median(plain) * 1e3:.2f} ms")
        for way, times in turns.items():
            print(f"  {way:17}{median(map(operator.truediv, times, plain)) - 1:+.1%}")


def memory(args):
    """The least step that reaches all that the switches keep: a gradient, a call, and an optimizer's step."""
    weight = torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD([weight], foreach=False)
    for step in range(1, args.memory + 1):
        weight.grad = None
        weight.backward()
        hvd.allreduce_(weight.grad)
        optimizer.step()
        if hvd.rank() == 0 and not step % (args.memory // 10):
            print(f"{step:,} steps: {psutil.Process().memory_info().rss / 1e6:.1f} MB", flush=True)


def main():
    args = arguments()
    if "HOROVOD_RANK" in os.environ:
        hvd.init()
        return memory(args) if args.memory else cost(args)
    switches = ["--profile", *["--check-numerics"] * bool(args.memory)]
    launch = [sys.executable, "-m", "rondel", "run", "--no-prefix", "-np", str(args.ranks), *switches]
    command = [*launch, sys.executable, *sys.argv]
    return subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}).returncode


if __name__ == "__main__":
    sys.exit(main())
