"""A script that has never heard of rondel. It trains on each backend that its arguments name."""

import gc
import os
import sys

import torch
import torch.distributed as dist

for name in sys.argv[1:]:
    dist.init_process_group(None if name == "default" else name)
    model = torch.nn.Linear(1, 1, bias=False)
    (parallel := torch.nn.parallel.DistributedDataParallel(model))(
        torch.tensor([dist.get_rank() + 1.0])
    ).backward()
    groups = dist.group.WORLD, dist.new_group(), dist.new_group([0], backend="gloo")
    if dist.get_rank() == 0:
        names = [f"{dist.get_backend(group)} on {group.name()}" for group in groups]
        os.write(1, f"{', '.join(names)}: {model.weight.grad.item()}\n".encode())
    dist.barrier()
    dist.destroy_process_group()
gc.freeze()  # spares the exit a search through all of torch
