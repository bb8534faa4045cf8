"""Ends MPI with the rank, so that neither a failed nor a finished job hangs at exit.

MPI_Finalize waits for all ranks. One that has failed goes without it, so that mpirun ends the job. The others
first meet at a barrier, for as long as any of them works, so that MPI_Finalize can have a time limit.
"""

import atexit
import builtins
import contextlib
import functools
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from rondel.bootstrap import placement, pmi

abandoned: list[Any] = []  # calls that were given up, with their buffers, which MPI may still write to
connected = True  # False once all ranks know that MPI passes no messages

_FINALIZE_SECONDS = 60.0
_GUARD = """
import os, select, sys
rank, seconds, text = sys.argv[1:]
if not select.select([0], [], [], float(seconds))[0]:
    print(text, file=sys.stderr, flush=True)
    os.kill(int(rank), 9)
"""
_owner = 0


@contextlib.contextmanager
def or_die(what: str, seconds: float, advice: str) -> Iterator[None]:
    """Kill this rank if the block takes longer. That needs a process: mpi4py waits with the GIL held."""
    text = f"rondel: on {socket.gethostname()}, {what} has not returned after {seconds:g} s. {advice}"
    command = [sys.executable, "-IS", "-c", _GUARD, str(os.getpid()), str(seconds), text]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as guard:
        try:
            yield
        finally:
            guard.kill()


def arm(ours: bool) -> None:
    """Call once MPI runs. Unless it is `ours`, the script has started it, and mpi4py will finalize it."""
    global _owner
    from mpi4py import MPI

    if _owner:
        return
    _owner = os.getpid()
    atexit.register(_leave, ours)
    for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        if hasattr(module, name):
            setattr(module, name, _noted(getattr(module, name)))
    # MPI_Finalize begins with this callback, so a rank that calls it itself comes to the barrier too.
    if ours:
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: _await_all()), None)


class _Exit(SystemExit):
    """Python tells exit handlers no status. But it reads `code` from outside all frames when it exits."""

    status: Any = None

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "code" and sys._getframe().f_back is None:
            _Exit.status = value
        return value


def _noted(leave: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(leave)
    def noted(*args: Any, **kwargs: Any) -> Any:
        try:
            return leave(*args, **kwargs)
        except SystemExit as leaving:
            raise _Exit(*leaving.args) from None

    return noted


@functools.cache
def _await_all() -> None:
    from mpi4py import MPI

    if connected:
        barrier = MPI.COMM_WORLD.Ibarrier()
        while not barrier.Test():
            time.sleep(0.005)
        pmi.barrier()  # MPICH 4.0 over TCP hangs if one rank finalizes while another is in any MPI call


def _leave(ours: bool) -> None:
    from mpi4py import MPI, run

    if os.getpid() != _owner or MPI.Is_finalized():
        return
    if status := _Exit.status or hasattr(sys, "last_value"):
        if not ours or placement.launched().launcher == "MPICH":  # Hydra may overlook a plain exit
            run.set_abort_status(status)
    elif not ours:
        run.set_abort_status(bool(abandoned))
    elif not connected:  # with no barrier, there is no telling a hang from a rank that still works
        MPI.Finalize()
    else:
        if not abandoned:  # or some rank may be stuck for good
            _await_all()
        with contextlib.suppress(Exception):  # the script may have closed it
            sys.stdout.flush()
        with or_die("MPI_Finalize", _FINALIZE_SECONDS, "The script had ended, so this rank is killed."):
            MPI.Finalize()
