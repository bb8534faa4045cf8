"""Real ranks under the real launcher, which stay up between tests, since importing torch is slow."""

import contextlib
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

DEADLINE = 90


class Ranks:
    """`launch(command, env=, stdout=, stderr=)` starts a job of `size` ranks that see this machine's /tmp."""

    def __init__(self, size, launch, env):
        self._folder = tempfile.TemporaryDirectory(prefix="rondel-ranks-", dir="/tmp")
        self._log = Path(self._folder.name, "output")
        address = f"{self._folder.name}/socket"
        with socket(AF_UNIX) as listener, self._log.open("w") as log:
            listener.bind(address)
            listener.listen(size)
            listener.settimeout(DEADLINE)
            self._launcher = launch([sys.executable, __file__, address], env=env, stdout=log, stderr=log)
            self._links, self.alive = [], True
            with self._reporting():
                links = [Connection(listener.accept()[0].detach()) for _ in range(size)]
                self._links = sorted(links, key=Connection.recv)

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

    def run(self, function, *args, **kwargs):
        """Every rank's result. If a rank raises, all are ended and the test fails with its traceback."""
        with contextlib.suppress(ValueError):  # test modules cannot be imported by name
            cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        with self._reporting():
            for link in self._links:
                link.send_bytes(cloudpickle.dumps((function, args, kwargs)))
            results, deadline = {}, time.monotonic() + DEADLINE
            while pending := [link for link in self._links if link not in results]:
                ready = wait(pending, deadline - time.monotonic())
                assert ready, f"no answer from ranks {[self._links.index(link) for link in pending]}"
                error, results[ready[0]] = pickle.loads(ready[0].recv_bytes())
                assert not error, f"on rank {self._links.index(ready[0])}:\n{error}"
            return [results[link] for link in self._links]

    def close(self):
        if not self.alive:
            return
        self.alive = False
        started = psutil.Process(self._launcher.pid).children(recursive=True)
        for link in self._links:
            link.close()
        try:
            self._launcher.wait(20)
        except subprocess.TimeoutExpired:
            self._launcher.kill()
        self._folder.cleanup()
        _, left = psutil.wait_procs(started, 20)
        assert not [process for process in left if process.status() != psutil.STATUS_ZOMBIE]


def local(size, transport="shm", **env):
    def launch(command, env, **options):
        run = [sys.executable, "-m", "rondel", "run", "-np", str(size), *command]
        return subprocess.Popen(run, env={**os.environ, **env}, stdin=subprocess.DEVNULL, **options)

    return Ranks(size, launch, {"RONDEL_TRANSPORT": transport, "OMP_NUM_THREADS": "1", **env})


class Pools(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self._running = {}

    def get(self, size, transport="shm"):
        key = size, transport
        if key not in self._running or not self._running[key].alive:
            self._running[key] = self.enter_context(contextlib.closing(local(size, transport)))
        return self._running[key]


def _serve(address):
    import horovod.torch as hvd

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
