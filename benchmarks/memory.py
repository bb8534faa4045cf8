"""What a rank costs: memory in bytes, and CPU while it idles. Measured before any peer has started."""

import re
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import rondel.torch as hvd
from rondel.bench.timing import WrongResult


def field(file, name):
    return 1024 * int(re.search(rf"^{name}:\s*(\d+)", Path("/proc/self", file).read_text(), re.M)[1])


def held():
    """Private memory, and this rank's part of what is shared. Library code does not count."""
    return field("smaps_rollup", "Pss_Anon") + field("smaps_rollup", "Pss_Shmem")


def train(model, optimizer, steps):
    inputs = torch.ones(4, model[0].in_features)
    for _ in range(steps):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()


def layers(count, width):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))
    return model, torch.optim.SGD(model.parameters(), lr=1e-3)


def start_and_reduce(size):
    """The peak above the tensor itself, from before `init` until both doors have reduced it."""
    tensor = torch.ones(size // 4)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = field("status", "VmRSS")
    hvd.init()
    dist.init_process_group("rondel")
    hvd.allreduce_(tensor, op=hvd.Sum)
    dist.all_reduce(tensor)
    peak = field("status", "VmHWM")
    if not tensor.min() == tensor.max() == hvd.size() ** 2:
        raise WrongResult("the allreduce that measures memory gave a wrong sum.")
    return peak - before


def beyond_gradients(size):
    """What training holds on top of the weights and one copy of the gradients, each of `size` bytes."""
    train(*layers(2, 500), 2)  # torch's own first use
    model, optimizer = layers(max(1, size // 4_000_000), 1000)
    before = held()
    train(model, hvd.DistributedOptimizer(optimizer, model.named_parameters()), 3)
    hvd.barrier()
    grown = held() - before
    hvd.barrier()
    return grown - sum(weight.nbytes for weight in model.parameters())


def growth(steps):
    model, optimizer = layers(2, 16)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    train(model, optimizer, steps // 20)
    before = held()
    train(model, optimizer, steps)
    return held() - before


def idle_share(seconds):
    hvd.barrier()
    before = time.process_time()
    time.sleep(seconds)
    return (time.process_time() - before) / seconds


def measure(size, steps):
    """The worst rank's figures."""
    mine = {"allreduce": start_and_reduce(size), "training": beyond_gradients(size)}
    mine |= {"growth": growth(steps), "idle": idle_share(steps / 10_000)}
    everyone = hvd.allgather_object(mine)
    dist.destroy_process_group()
    return {"bytes": size, "steps": steps} | {name: max(each[name] for each in everyone) for name in mine}
