"""A script that has never heard of rondel. It trains on each backend that its arguments name."""

import contextlib
import gc
import os
import sys

import torch
import torch.distributed as dist

for name in sys.argv[1:]:
    if name == "fake":
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group(name, store=FakeStore(), rank=int(os.environ["RANK"]), world_size=2)
        groups, result = [dist.group.WORLD], ""
    else:
        dist.init_process_group(None if name == "undefined" else name)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([dist.get_rank() + 1.0])).backward()
        groups = [dist.group.WORLD, dist.new_group(), dist.new_group([0], backend="gloo")]
        result = f": {model.module.weight.grad.item()}"
        dist.monitored_barrier()
        if name == "nccl":  # both of these ask for NCCL's version
            with torch.profiler.profile(), contextlib.suppress(TypeError):
                dist.all_reduce("not a tensor")
    if dist.get_rank() == 0:
        print(", ".join(f"{dist.get_backend(group)} on {group.name()}" for group in groups) + result)
    dist.barrier()
    dist.destroy_process_group()
gc.freeze()  # spares the exit a search through all of torch
