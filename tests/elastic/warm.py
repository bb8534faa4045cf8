"""A `python` that has imported torch already, for tests and soaks that start hundreds of ranks.

The command that `interpreter()` yields stands in for a real process, which a server forks. That process gets
its arguments, variables, directory, streams and signals, and the two end together and in the same way.
With `--hasty` before the script, Python skips its last clearing up.
"""

import atexit
import contextlib
import json
import os
import select
import signal
import socket
import sys


@contextlib.contextmanager
def interpreter():
    import subprocess
    import tempfile

    with tempfile.TemporaryDirectory(prefix="rondel-warm-", dir="/tmp") as folder:
        address, pipe = f"{folder}/socket", subprocess.PIPE
        env = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with subprocess.Popen(
            [sys.executable, "-u", __file__, address], stdin=pipe, stdout=pipe, env=env
        ) as server:
            assert server.stdout.readline() == b"ready\n"
            yield [sys.executable, "-IS", __file__, address, "--hasty"]


class Haste:
    """The program that runs inside ends after its threads and `atexit` functions, with its status.

    Python would go on to free every object, which takes a forked process longer than most tests' work.
    `atexit` functions that are older than this object do not run.
    """

    def __init__(self):
        self._status, self._exit = None, os._exit  # before rondel wraps it
        atexit.register(self._end)

    def __enter__(self):
        pass

    def __exit__(self, kind, error, _):
        if kind is not KeyboardInterrupt:
            code = error.code if kind is SystemExit else int(kind is not None)
            self._status = code if isinstance(code, int) else int(code is not None)

    def _end(self):
        if self._status is not None:
            sys.stdout.flush()
            self._exit(self._status)


def _stand_in(address, arguments):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        link.connect(address)
        socket.send_fds(link, [json.dumps([arguments, dict(os.environ), os.getcwd()]).encode()], [0, 1, 2])
        pid = int(link.recv(32))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT):
            signal.signal(number, lambda number, _: _send(pid, number))
        code = int(link.recv(32))
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)


def _send(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def _serve(address):
    """Returns in each new process only, with its link."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        print("ready")
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            link, _ = listener.accept()
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return link
            link.close()
    os._exit(0)


def _become(link):
    from rondel.system.machine import process_handle  # not at the top: the stand-in has no packages

    message, streams, _, _ = socket.recv_fds(link, 1 << 20, 3)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    if pid := os.fork():
        with contextlib.suppress(OSError):
            link.send(b"%d" % pid)
        if link in select.select([link, process_handle(pid)], [], [])[0]:
            os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            link.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    link.close()
    sys.argv, variables, directory = json.loads(message)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(directory)


if __name__ == "__main__":
    if sys.argv[2:]:
        _stand_in(sys.argv[1], sys.argv[2:])
    haste = Haste()
    import gc
    import runpy

    import torch
    import torch.distributed.optim

    import horovod.torch  # noqa: F401
    import rondel.backend.start
    import rondel.data
    import rondel.elastic.shards  # noqa: F401

    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports as much again
    gc.freeze()
    _become(_serve(sys.argv[1]))
    if hasty := sys.argv[0] == "--hasty":
        del sys.argv[0]
    sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))  # as Python does
    with haste if hasty else contextlib.nullcontext():
        runpy.run_path(sys.argv[0], run_name="__main__")
