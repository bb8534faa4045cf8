"""A rank without torch. It takes the steps named by its arguments, and prints a JSON line after each."""

import gc
import json
import os
import sys
import time

import psutil

from rondel.bootstrap import banner, placement, pmi, rendezvous
from rondel.errors import StartError
from rondel.net import wire
from rondel.net.store import Store


def show(**facts):
    os.write(1, json.dumps(facts).encode() + b"\n")


def meet(*arguments):
    try:
        info = rendezvous.meet(*arguments)
    except StartError as error:
        return show(error=str(error))
    banner.announce(info, "none", rdma=False)
    listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    mine = [info.address, info.interface, listening, info.secret.hex()]
    addresses, interfaces, listening, secrets = zip(*info.exchange("test", mine), strict=True)
    if info.rank == 0:
        show(
            launcher=info.launcher,
            hosts=info.hosts,
            names=info.host_names,
            addresses=addresses,
            interfaces=interfaces,
            listening=[address for each in listening for address in each],
            secrets=sorted(set(secrets)),
            failed_probes=info.failed_probes,
        )
    info.close()


def mpi():
    from mpi4py import MPI

    total = MPI.COMM_WORLD.allreduce(1)
    if MPI.COMM_WORLD.rank == 0:
        show(mpi=total)
    pmi.barrier()  # or MPICH 4.0 may hang when mpi4py finalizes it


def through_store(rank, path):
    import torch.distributed as dist

    store = dist.FileStore(path, 2)
    meet(store, rank, 2)
    meet(store, rank, 2)


def tell():
    """Print the pid now, and a line once the store has this rank."""

    def gather(store, *arguments, **options):
        Store.gather = plain
        plain(store, *arguments[:-1], 0, **options)
        print("connected", flush=True)
        return plain(store, *arguments, **options)

    print(os.getpid(), flush=True)
    plain, Store.gather = Store.gather, gather


def main():
    for step in sys.argv[1:]:
        verb, _, argument = step.partition("=")
        if verb == "absent" and placement.find().rank == int(argument):
            return
        if verb == "late" and placement.find().rank == int(argument):
            time.sleep(0.5)
        if verb == "crowd":  # as in rank 0 of a large job, which holds a connection to every rank
            wire.allow_connections(2048)
            while os.dup(2) < 1024:
                pass
        if verb == "crash" and int(os.environ["TORCHELASTIC_RESTART_COUNT"]) < int(argument):
            os.environ["RONDEL_SECRET"] = "so that no rank slips in before the crash"
            rendezvous._gather_hosts = lambda *_: os._exit(1)  # its address stays in the store
            meet()
        if verb == "spawn":
            import torch.multiprocessing

            torch.multiprocessing.start_processes(through_store, (argument,), 2, start_method="fork")
        if verb in ("meet", "mpi", "tell"):
            globals()[verb]()


if __name__ == "__main__":
    gc.disable()  # torch, where a step needs it, loads and ends faster
    main()
    gc.freeze()
