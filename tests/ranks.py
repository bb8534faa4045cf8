"""Real ranks under the real launcher, which stay up between tests, since importing torch is slow."""

import contextlib
import gc
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from socket import AF_UNIX, socket

import cloudpickle
import psutil
import pytest

from rondel.launch import mpi

DEADLINE = 90
COLD = (sys.executable,)


class Ranks:
    """`launch(command, env=, stdout=, stderr=)` starts a job of `size` ranks that see this machine's /tmp.

    `python` is the command of their interpreter, such as one of elastic/warm.py.
    """

    def __init__(self, size, launch, env, python=COLD):
        self._folder = tempfile.TemporaryDirectory(prefix="rondel-ranks-", dir="/tmp")
        self._log = Path(self._folder.name, "output")
        address = f"{self._folder.name}/socket"
        with socket(AF_UNIX) as listener, self._log.open("w") as log:
            listener.bind(address)
            listener.listen(size)
            listener.settimeout(DEADLINE)
            self._launcher = launch([*python, __file__, address], env=env, stdout=log, stderr=log)
            self._links, self._started, self.alive = [], set(), True
            with self._reporting():
                links = [Connection(listener.accept()[0].detach()) for _ in range(size)]
                self._links = sorted(links, key=Connection.recv)
            self._note_processes()

    def _note_processes(self):
        """Those that `close` expects to be gone. A job that has ended already has none to add."""
        if self._launcher.poll() is None:
            self._started.update(psutil.Process(self._launcher.pid).children(recursive=True))

    @contextlib.contextmanager
    def _reporting(self):
        try:
            yield
        except BaseException:
            print(self.output()[-20000:])
            self.close()
            raise

    def output(self):
        return self._log.read_text()

    def send(self, function, *args, **kwargs):
        with contextlib.suppress(ValueError):  # test modules cannot be imported by name
            cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        for link in self._links:
            link.send_bytes(cloudpickle.dumps((function, args, kwargs)))

    def run(self, function, *args, **kwargs):
        """Every rank's result. If a rank raises, all are ended and the test fails with its traceback."""
        with self._reporting():
            self.send(function, *args, **kwargs)
            results, deadline = {}, time.monotonic() + DEADLINE
            while pending := [link for link in self._links if link not in results]:
                ready = wait(pending, deadline - time.monotonic())
                assert ready, f"no answer from ranks {[self._links.index(link) for link in pending]}"
                error, results[ready[0]] = pickle.loads(ready[0].recv_bytes())
                assert not error, f"on rank {self._links.index(ready[0])}:\n{error}"
            return [results[link] for link in self._links]

    def hang_up(self):
        self._note_processes()
        for link in self._links:
            link.close()

    def close(self):
        if not self.alive:
            return
        self.hang_up()
        self.alive = False
        try:
            self._launcher.wait(20)
        except subprocess.TimeoutExpired:
            self._launcher.kill()
        self._folder.cleanup()
        deadline = time.monotonic() + 20
        while left := [*filter(_running, self._started)]:
            assert time.monotonic() < deadline, left
            time.sleep(0.02)


def _running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def local(size, transport="shm", python=COLD, **env):
    def launch(command, env, **options):
        run = [sys.executable, "-m", "rondel", "run", "-np", str(size), *command]
        return subprocess.Popen(run, env={**os.environ, **env}, stdin=subprocess.DEVNULL, **options)

    return Ranks(size, launch, {"RONDEL_TRANSPORT": transport, "OMP_NUM_THREADS": "1", **env}, python)


def on_hosts(cluster, size, engine, python):
    """On two hosts, the first of which gets the odd rank, with "Gloo" or "MPI" between them."""

    def launch(command, env, **options):
        hosts = f"node1:{size - size // 2},node2:{size // 2}"
        run = [sys.executable, "-m", "rondel", "run", "-H", hosts, *["--mpi"] * (engine == "MPI"), *command]
        return cluster.start("node1", *run, env=env, **options)

    def prepare():
        from rondel.runtime import job
        from rondel.torch import overlap

        overlap._LEAST_BYTES = 0  # so that small models go the way of large ones
        return job.current.routes.name

    pool = Ranks(size, launch, {"RONDEL_TRANSPORT": "shm", "OMP_NUM_THREADS": "1"}, python)
    assert set(pool.run(prepare)) == {"shared memory + " * (size > 2) + engine}
    return pool


def choose_gpu(rank, size):
    """NCCL refuses two ranks on one GPU, so with too few it is told that the ranks' hosts differ."""
    import torch

    if torch.cuda.device_count() < size:
        os.environ.update(NCCL_HOSTID=str(rank), NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(rank % torch.cuda.device_count())


def on_gpus(size, how, python=COLD, **env):
    """`how` is "shared gpu" or "nccl". Where there is no GPU, each rank gets a simulated one."""
    import torch

    import simulated_gpu

    if simulate := not torch.cuda.is_available():
        if why := simulated_gpu.obstacle():
            pytest.skip(f"there is no GPU, and {why}")
        simulated_gpu.build()

    def prepare():
        if simulate:
            simulated_gpu.install("shared" if how == "shared gpu" else None)
        elif how == "nccl":
            choose_gpu(int(os.environ["HOROVOD_RANK"]), size)

    if how == "shared gpu" and not simulate:
        env["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    pool = local(size, python=python if simulate else COLD, **env)
    pool.run(prepare)
    return pool


class Pools(contextlib.ExitStack):
    def __init__(self, python):
        super().__init__()
        self._python, self._running, self._cluster, self._warm = python, {}, None, None

    def get(self, size, transport="shm"):
        key = size, transport
        if key not in self._running or not self._running[key].alive:
            self._running[key] = self.enter_context(contextlib.closing(self._start(size, transport)))
        return self._running[key]

    def __exit__(self, *error):
        for pool in self._running.values():  # so that they all end at the same time
            pool.hang_up()
        return super().__exit__(*error)

    def _start(self, size, transport):
        from cluster import Cluster, or_skip  # a plug-in, which pytest wants to be the first to import

        if transport in ("nccl", "shared gpu"):
            return on_gpus(size, transport, self._python)
        if transport not in ("hosts", "mpi"):
            return local(size, transport, self._python)
        if transport == "mpi" and (lack := mpi.missing()):
            pytest.skip(lack)
        # Not the fixture's cluster, which is swept after each test.
        self._cluster = self._cluster or self.enter_context(or_skip(Cluster(slurm=False)))
        if transport == "mpi":
            return on_hosts(self._cluster, size, "MPI", COLD)
        self._warm = self._warm or self.enter_context(self._cluster.warm())
        return on_hosts(self._cluster, size, "Gloo", [*self._warm, "--hasty"])


def _serve(address):
    gc.disable()  # collections take a third of the time that torch needs to load
    import horovod.torch as hvd

    gc.freeze()
    gc.enable()
    sys.path.append(str(Path(__file__).parents[1]))  # torch 2.8's compiler imports a function's module
    hvd.init()
    with Client(address) as link, contextlib.suppress(EOFError, ConnectionError):
        link.send(hvd.rank())
        while True:
            try:
                function, args, kwargs = pickle.loads(link.recv_bytes())
                reply = cloudpickle.dumps((None, function(*args, **kwargs)))
            except EOFError:
                raise
            except BaseException:
                reply = pickle.dumps((traceback.format_exc(), None))
            link.send_bytes(reply)


if __name__ == "__main__":
    _serve(sys.argv[1])
    gc.freeze()  # and most of the time that it needs to end
