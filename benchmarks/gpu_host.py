"""Times the CPU's share of a step and of a call on GPUs, beside NCCL. Kernels and collectives do nothing.

python tests/cuda_stubs/run.py 2.14.1 rondel run -np 2 python benchmarks/gpu_host.py
"""

import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

import cuda_stubs
import horovod.torch as hvd
import rondel.backend  # noqa: F401

ROUNDS, REPEATS = 15, 20


class Model(nn.Module):
    """As many tensors and bytes as ResNet-50, and no call of cuBLAS or cuDNN."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.empty(160_000, device="cuda") for _ in range(160))

    def forward(self, x):
        for weight in self.weights:
            x = x * weight
        return x.sum()


def stepper(group=None, horovod=False):
    net, batch = Model(), torch.ones(1, device="cuda")
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    if group:
        options = {"gradient_as_bucket_view": True, "init_sync": False}
        net = nn.parallel.DistributedDataParallel(net, process_group=group, **options)
    if horovod:
        optimizer = hvd.DistributedOptimizer(optimizer)

    def step():
        optimizer.zero_grad()
        net(batch).backward()
        optimizer.step()

    return step


def main():
    hvd.init()
    torch.cuda.set_device(hvd.local_rank())
    dist.init_process_group("rondel")
    nccl, tensor = dist.new_group(backend="nccl"), torch.zeros(1000, device="cuda")
    ways = {
        "a step in one process": stepper(),
        "a step of DDP on NCCL": stepper(nccl),
        "a step of DDP on rondel": stepper(dist.group.WORLD),
        "a step of DistributedOptimizer": stepper(horovod=True),
        "all_reduce on NCCL": lambda: dist.all_reduce(tensor, group=nccl),
        "all_reduce on rondel": lambda: dist.all_reduce(tensor),
        "hvd.allreduce_": lambda: hvd.allreduce_(tensor),
    }
    for way in [*ways.values()] * 2:  # DDP's second step sends the order of its buckets
        way()
    torch.cuda.synchronize()
    cuda_stubs.device.idle, times = True, {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, way in ways.items():
            hvd.barrier()
            start = time.perf_counter()
            for _ in range(REPEATS):
                way()
            times[name].append(max(hvd.allgather_object((time.perf_counter() - start) / REPEATS)))
    for name in ways if hvd.rank() == 0 else ():
        print(f"{name:32}{statistics.median(times[name]) * 1e6:8.0f} µs")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
