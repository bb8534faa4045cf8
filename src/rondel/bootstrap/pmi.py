"""Talks to Hydra, MPICH's launcher, in PMI-1 text on the socket that the rank shares with MPI."""

import atexit
import contextlib
import os
import select
import socket
import stat
import sys

from rondel.bootstrap import placement
from rondel.net import wire
from rondel.system import lineage


def ask(command: str) -> dict[str, str]:
    """The fields of the answer, or an OSError."""
    number = os.environ.get("PMI_FD", "")
    if not number.isdecimal() or not stat.S_ISSOCK(os.fstat(int(number)).st_mode):
        raise OSError("PMI_FD is not a socket")
    with socket.socket(fileno=os.dup(int(number))) as sock:
        # After MPI_Finalize the number may be another socket's. A peer outside our container has pid 0.
        if sock.family != socket.AF_UNIX or wire.peer(sock)[0] not in (0, *lineage.ancestors()):
            raise OSError("PMI_FD is closed")
        atexit.unregister(_finalize)
        atexit.register(_finalize)
        sock.sendall(f"cmd={command}\n".encode())
        reply = b""
        while not reply.endswith(b"\n"):  # no settimeout: it would make MPI's descriptor non-blocking
            if not wire.ready(sock.fileno(), select.POLLIN, 60) or not (more := sock.recv(4096)):
                raise ConnectionError("it does not answer")
            reply += more
    return dict(word.partition("=")[::2] for word in reply.decode().split())


def barrier() -> None:
    """Wait for all ranks without calling MPI, if Hydra has started them and can be asked."""
    if placement.launched().launcher == "MPICH":
        with contextlib.suppress(OSError):
            ask("barrier_in")


def _finalize() -> None:
    """Hydra fails the job if a rank uses PMI and never sends `finalize`. A started MPI sends it itself."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and (mpi.Is_finalized() or mpi.COMM_WORLD.size > 1):
        return
    with contextlib.suppress(OSError):
        ask("finalize")


os.register_at_fork(after_in_child=lambda: atexit.unregister(_finalize))
