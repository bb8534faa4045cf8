"""A DDP script as users write it. `spawn FILE` starts its own ranks; `stall FILE` adds a late rank 1."""

import gc
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import rondel.backend


def show(text):
    os.write(1, f"{text}\n".encode())


def main(rank=None, file=None):
    given = {"rank": rank, "world_size": 2} if file else {}
    for method in None, file and f"file://{file}":  # a script may start again
        dist.init_process_group("rondel", method, **given)
        dist.all_reduce(total := torch.tensor(dist.get_rank() + 1.0))
        assert dist.group.WORLD.name() == "rondel"
        (store := dist.distributed_c10d._get_default_store()).add("came", 1)
        dist.barrier()
        assert store.add("came", 0) >= dist.get_world_size()
        result = f"rank {dist.get_rank()} of {dist.get_world_size()}: {total.item():g}"
        dist.barrier()
        dist.destroy_process_group()
    show(result)


def stall(flag):
    dist.init_process_group("rondel", timeout=timedelta(seconds=1))
    late, tensor = dist.get_rank() == 1, torch.ones(1)
    unawaited = None if late else dist.irecv(tensor, 1)
    (extended := dist.new_group(timeout=timedelta(seconds=1))).set_timeout(timedelta(minutes=1))
    time.sleep(2 * late)
    for work in dist.group.WORLD.barrier(patient()), extended.barrier():
        work.wait()
    dist.send(tensor, 0) if late else unawaited.wait()
    while late and not os.path.exists(flag):
        time.sleep(0.01)
    try:
        dist.all_reduce(tensor)
    except rondel.PeerError as error:
        show(f"{dist.get_rank()} got: {error}")
    os.makedirs(flag, exist_ok=True)


def patient():
    options = dist.BarrierOptions()
    options.timeout = timedelta(minutes=1)
    return options


if __name__ == "__main__":
    if sys.argv[1:2] == ["spawn"]:
        torch.multiprocessing.spawn(main, (sys.argv[2],), 2)
    else:
        main()
    if sys.argv[1:2] == ["stall"]:
        stall(sys.argv[2])
    gc.freeze()  # spares the exit a search through all of torch
