"""Real Horovod as a peer: a job in its own environment, whose ranks take turns for the ranks of ours.

Each borrows its asker's cores. Between turns Horovod is shut down, since its thread polls when idle.
"""

import contextlib
import os
import subprocess
import sys
import time
from functools import cache, partial
from multiprocessing.connection import Client, Listener
from pathlib import Path

START_SECONDS = 120


@contextlib.contextmanager
def running(environment, folder, ranks):
    """Yields why Horovod is absent, or None once its ranks listen in `folder`."""
    import rondel

    if not environment:
        yield "pass --horovod with the environment that it is installed in"
        return
    programs, log = Path(environment).absolute() / "bin", Path(folder, "horovod.log")
    if not (programs / "horovodrun").exists():
        yield f"{programs} has no horovodrun"
        return
    line = [programs / "horovodrun", "-np", str(ranks), programs / "python", __file__]
    env = {**os.environ, "PATH": f"{programs}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1", "PYTHONPATH": ""}
    with log.open("w") as output:
        line += [folder, Path(rondel.__file__).parents[1]]
        job = subprocess.Popen(line, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + START_SECONDS
        while (waiting := len(list(Path(folder).glob("*.socket"))) < ranks) and time.monotonic() < deadline:
            if job.poll() is not None:
                break
            time.sleep(0.1)
        yield f"it did not start: {log.read_text().strip()[-300:]!r}" if waiting else None
    except BaseException:
        print(log.read_text()[-2000:], file=sys.stderr)
        raise
    finally:
        job.terminate()
        job.wait()


def connect(folder, rank, barrier):
    """Returns a function that has Horovod take a turn at a collective and size, or at a model."""
    link = Client(f"{folder}/{rank}.socket")
    link.send(os.sched_getaffinity(0))

    def turn(*request):
        barrier()
        link.send(request)
        return link.recv()

    return turn


def serve(folder, source):
    sys.path.append(source)  # last, so that `horovod` is the real one
    import torch
    from mpi4py import MPI  # with MPI started here, Horovod can start again after a shutdown

    import horovod.torch as hvd
    import models
    import training
    from rondel.bench.workloads import Workload

    if hvd.init.__module__.startswith("rondel"):
        sys.exit("this environment has rondel's horovod package, not Horovod.")
    torch.set_num_threads(1)
    world = MPI.COMM_WORLD
    place = world.rank, world.size

    @cache
    def prepared(what, size=None):
        if what in models.TASKS:
            distribute = partial(training.with_horovod_api, hvd)
            return training.Training("Horovod", models.TASKS[what], distribute, *place, world.Barrier).turn

        def bind(_, target):
            return partial(hvd.allreduce_, target, name="x", op=hvd.Sum)

        return Workload(what, size, *place).timer("Horovod", bind, world.Barrier)

    with Listener(f"{folder}/{world.rank}.socket") as listener, listener.accept() as link:
        os.sched_setaffinity(0, link.recv())
        with contextlib.suppress(EOFError):
            while request := link.recv():
                hvd.init()
                samples = prepared(*request)()
                hvd.shutdown()
                link.send(samples)


if __name__ == "__main__":
    serve(*sys.argv[1:])
