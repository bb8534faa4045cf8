"""What splitting the optimizer's update among a host's ranks could gain, at its very best.

The weights are one flat tensor, the kernel is fused, and nothing is spent on keeping the optimizer's state
readable on every rank. Each way starts from averaged gradients and ends with new weights on all ranks.
"""

import time

import torch
import torch.distributed as dist

from rondel.bench.timing import WrongResult

STEPS = 10
allgather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its older name


def ways(task, runner, folder):
    """Collective. Turns by name, and a check of their results."""
    count = sum(param.numel() for param in task.model().parameters()) // runner.size * runner.size
    grad = torch.randn(count, generator=torch.Generator().manual_seed(0))
    whole, gathered = torch.zeros(count), torch.zeros(count)
    path = folder / f"weights-{count}"
    if runner.rank == 0:
        path.write_bytes(bytes(4 * count))
    runner.barrier()
    shared = torch.from_file(str(path), shared=True, size=count)
    own = slice(runner.rank * count // runner.size, (runner.rank + 1) * count // runner.size)

    def turn(weights, part, exchange):
        param = torch.nn.Parameter(weights[part])
        param.grad = grad[part]
        optimizer = task.optimizer([param], fused=True)

        def run():
            runner.barrier()
            start = time.perf_counter()
            for _ in range(STEPS):
                optimizer.step()
                exchange()
            return [(time.perf_counter() - start) / STEPS]

        return run

    def check():
        if not all(torch.allclose(each, whole, atol=1e-5) for each in (gathered, shared)):
            raise WrongResult("a split update gave other weights than the whole one.")

    return {
        "whole": turn(whole, slice(None), lambda: None),
        "split, then allgather": turn(gathered, own, lambda: allgather(gathered, gathered[own])),
        "split, shared weights": turn(shared, own, runner.barrier),
    }, check
