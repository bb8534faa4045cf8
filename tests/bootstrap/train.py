"""`train.py FOLDER API...` trains through each API, and saves the weights in the folder."""

import gc
import os
import sys

import torch
import torch.distributed as dist

BATCH = 12  # which 1, 2, 3 and 4 ranks divide


def build(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 2)).double()


def fit(model, optimizer, rank, size):
    data = torch.randn(4, BATCH, 7, dtype=torch.double, generator=torch.Generator().manual_seed(1))
    for batch in data[:, rank::size]:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch[:, :5]), batch[:, 5:]).backward()
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def one_process():
    model = build(0)
    return fit(model, sgd(model), 0, 1)


def horovod():
    import horovod.torch as hvd

    hvd.init()
    rank, model = hvd.rank(), build(hvd.rank())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    weights = fit(model, hvd.DistributedOptimizer(sgd(model), model.named_parameters()), rank, hvd.size())
    hvd.shutdown()
    return rank, weights


def backend(**arguments):
    import rondel.backend  # noqa: F401

    dist.init_process_group("rondel", **arguments)
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(build(rank))
    weights = fit(model, sgd(model), rank, dist.get_world_size())
    dist.destroy_process_group()
    return rank, weights


def spawned(rank, folder):
    _, weights = backend(init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.save(weights, os.path.join(folder, f"backend-{rank}.pt"))


if __name__ == "__main__":
    folder, *apis = sys.argv[1:]
    for api in apis:
        if api == "spawn":
            torch.multiprocessing.start_processes(spawned, (folder,), 2, start_method="fork")
        else:
            rank, weights = globals()[api]()
            torch.save(weights, os.path.join(folder, f"{api}-{rank}.pt"))
    gc.freeze()  # spares the exit a search through all of torch
