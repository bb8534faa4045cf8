"""Timed training steps. Real Horovod runs this too, on Python 3.9."""

import copy
import os
import time

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

from rondel.bench.timing import WrongResult

BATCHES = 7
STEPS, WARM_UP = 3, 1  # of a turn


def alone(model, optimizer):
    return model, optimizer


def barrier_only(model, optimizer):
    """The limit: `Training` puts a barrier where the allreduce would be."""
    return model, optimizer


def with_horovod_api(hvd, model, optimizer):
    return model, hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())


def with_ddp(group, model, optimizer):
    return DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True), optimizer


def unbound_gloo(cores):
    """A second Gloo group, whose threads may use any of `cores`. Its better group counts for Gloo."""
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    group = torch.distributed.new_group(backend="gloo")
    os.sched_setaffinity(0, own)
    return group


def batch(task, rank, step):
    return task.batch(torch.Generator().manual_seed(rank * BATCHES + step))


class Training:
    """Collective. Its first step must have the gradient that plain PyTorch finds on all ranks' batches."""

    def __init__(self, name, task, distribute, rank, ranks, barrier, tolerance=1e-4):
        torch.manual_seed(0)
        self.name, self.task, self.barrier, self.steps = name, task, barrier, 0
        self.is_limit = distribute is barrier_only
        self.batches = [batch(task, rank, step) for step in range(BATCHES)]
        plain = copy.deepcopy(model := task.model())
        self.model, self.optimizer = distribute(model, task.optimizer(model.parameters()))
        self.step()
        sources = [rank] if distribute in (alone, barrier_only) else range(ranks)
        for inputs, targets in (batch(task, source, 0) for source in sources):
            (task.loss(plain(inputs), targets) / len(sources)).backward()
        got, want = (torch.cat([p.grad.reshape(-1) for p in each.parameters()]) for each in (model, plain))
        if not (got - want).norm() <= tolerance * want.norm():
            raise WrongResult(f"{name} gave rank {rank} a wrong gradient.")

    def step(self):
        inputs, targets = self.batches[self.steps % BATCHES]
        self.steps += 1
        self.optimizer.zero_grad()
        self.task.loss(self.model(inputs), targets).backward()
        if self.is_limit:
            self.barrier()
        self.optimizer.step()

    def turn(self):
        for _ in range(WARM_UP):
            self.step()
        self.barrier()
        start = time.perf_counter()
        for _ in range(STEPS):
            self.step()
        return [(time.perf_counter() - start) / STEPS]

    def check(self, gather):
        if len(set(gather(parameters_to_vector(self.model.parameters()).double().sum().item()))) > 1:
            raise WrongResult(f"{self.name} left the ranks with different weights.")
