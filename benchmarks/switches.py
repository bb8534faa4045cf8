"""What --profile and --check-numerics add to a training step on two ranks, and whether memory grows."""

import argparse
import contextlib
import io
import operator
import os
import subprocess
import sys
import time
from statistics import median
from unittest import mock

import psutil
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import rondel.cpu
import rondel.torch as hvd
import training
from models import TASKS
from rondel.runtime.numerics import EVERY

WAYS = {"--profile": "RONDEL_PROFILE", "--check-numerics": "RONDEL_CHECK_NUMERICS", "off again": "UNUSED"}
TUNED = "keep_memory", "narrow_convolution", "vector_pooling", "fused_optimizer"


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", choices=TASKS, default="MNIST CNN")
    add("--door", choices=["horovod", "ddp"], default="horovod")
    add("--tuned", action="store_true", help="with rondel.cpu.optimize's kernels, which shorten the step")
    add("--rounds", type=int, default=20, help="turns for each way")
    add("--memory", type=int, metavar="STEPS", help="instead, take so many tiny steps with both switches on")
    return parser.parse_args()


@contextlib.contextmanager
def job(*variables):
    with (
        mock.patch.dict(os.environ, dict.fromkeys(variables, "1")),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        hvd.init()
        yield
        hvd.shutdown()


def steps(args, task, batches):
    """Yields the time of each step. The batches come through a DataLoader, which --profile times too."""
    torch.manual_seed(0)
    model = task.model()
    model, optimizer = rondel.cpu.optimize(
        model, task.optimizer(model.parameters()), choice=TUNED * args.tuned
    )
    if args.door == "ddp":
        dist.init_process_group("rondel")
        model, optimizer = training.with_ddp(None, model, optimizer)
    else:
        model, optimizer = training.with_horovod_api(hvd, model, optimizer)
    start = time.perf_counter()
    for inputs, targets in DataLoader(batches, batch_size=None):
        optimizer.zero_grad()
        task.loss(model(inputs), targets).backward()
        optimizer.step()
        yield -start + (start := time.perf_counter())
    if args.door == "ddp":
        dist.destroy_process_group()


def cost(args):
    """Each turn is a job of its own in the same processes, and is compared with its round's plain one."""
    task, rank = TASKS[args.model], int(os.environ["HOROVOD_RANK"])
    batches = [training.batch(task, rank, step % training.BATCHES) for step in range(EVERY)]
    turns = {name: [] for name in ("off", *WAYS)}
    for number in range(args.rounds):
        for name in [*turns][:: -1 if number % 2 else 1]:
            with job(WAYS.get(name, "UNUSED")):
                times = [*steps(args, task, batches)]
            usual = median(times[5:])
            turns[name].append(usual + (times[-1] - usual) / EVERY)  # the last step compares the replicas
    if rank == 0:
        plain = turns.pop("off")
        print(f"{args.model}, {args.door}{', tuned' * args.tuned}: {median(plain) * 1e3:.2f} ms")
        for name, times in turns.items():
            print(f"  {name:17}{median(map(operator.truediv, times, plain)) - 1:+.1%}")


def memory(args):
    with job("RONDEL_PROFILE", "RONDEL_CHECK_NUMERICS"):
        model, inputs = torch.nn.Linear(1, 1, bias=False), torch.ones(1)
        hvd.broadcast_parameters(model.state_dict(), 0)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters()))
        for step in range(1, args.memory + 1):
            optimizer.zero_grad()
            model(inputs).backward()
            optimizer.step()
            if hvd.rank() == 0 and not step % (args.memory // 10):
                print(f"{step:,} steps: {psutil.Process().memory_info().rss / 1e6:.1f} MB", flush=True)


def main():
    args = arguments()
    if "HOROVOD_RANK" in os.environ:
        return memory(args) if args.memory else cost(args)
    command = [sys.executable, "-m", "rondel", "run", "--no-prefix", "-np", "2", sys.executable, *sys.argv]
    return subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}).returncode


if __name__ == "__main__":
    sys.exit(main())
