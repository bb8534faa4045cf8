"""Finalizes MPI when the rank exits, so that neither a failed nor a finished job hangs silently.

MPI_Finalize waits for all ranks. A rank that ends with an exception skips it, so that mpirun ends the job.
The others first wait at a barrier, for as long as any rank works, so that MPI_Finalize can have a time limit.
Python tells exit handlers no status, so `sys.exit(1)` counts as a normal end, and a long wait is reported.
"""

import atexit
import contextlib
import functools
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from rondel import settings
from rondel.bootstrap import placement, pmi

abandoned: list[Any] = []  # unfinished requests, with their buffers, which MPI may still write to
connected = True  # False once all ranks know that MPI passes no messages

_FINALIZE_SECONDS = 60.0
# A process, since mpi4py holds the GIL in MPI_Init and MPI_Finalize. It ends when its stdin does.
_TIMER = """
import os, select, sys
seconds, text, victim = sys.argv[1:]
if not select.select([0], [], [], float(seconds))[0]:
    os.write(2, os.fsencode(text))
    if int(victim):
        os.kill(int(victim), 9)
"""
_owner = 0


def _start_timer(seconds: float, text: str, victim: int) -> subprocess.Popen[bytes]:
    text = f"rondel: on {socket.gethostname()}, {text}\n"
    command = [sys.executable, "-IS", "-c", _TIMER, str(seconds), text, str(victim)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


@contextlib.contextmanager
def kill_after(what: str, seconds: float, advice: str) -> Iterator[None]:
    """Kill this rank if the block takes longer."""
    text = f"{what} has not returned after {seconds:g} s. {advice}"
    with _start_timer(seconds, text, victim=os.getpid()) as timer:
        try:
            yield
        finally:
            timer.kill()


def arm(ours: bool) -> None:
    """Call once MPI runs. Unless it is `ours`, the script has started it, and mpi4py will finalize it."""
    global _owner
    from mpi4py import MPI

    if _owner:
        return
    _owner = os.getpid()
    atexit.register(_at_exit, ours)
    # MPI_Finalize begins with this callback, so a rank that calls it itself comes to the barrier too.
    if ours:
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: _await_all()), None)


@functools.cache
def _await_all() -> None:
    from mpi4py import MPI

    if connected:
        barrier = MPI.COMM_WORLD.Ibarrier()
        while not barrier.Test():  # MPI_Wait would spin on a core for as long as another rank works
            time.sleep(0.005)
        pmi.barrier()  # MPICH 4.0 over TCP hangs if one rank finalizes while another is in any MPI call


def _warn_of_a_long_wait() -> None:
    from mpi4py import MPI

    if (seconds := max(0.5, settings.stall_warning_time())) < 1e9:  # infinite if the stall check is off
        text = (
            f"rank {MPI.COMM_WORLD.rank} ended {seconds:g} s ago, and waits for the others to finalize MPI. "
            "To end the whole job from one rank, raise an exception in place of sys.exit."
        )
        if pipe := _start_timer(seconds, text, victim=0).stdin:
            os.dup(pipe.fileno())  # stays open past Python's shutdown, after which mpi4py finalizes


def _at_exit(ours: bool) -> None:
    from mpi4py import MPI, run

    if os.getpid() != _owner or MPI.Is_finalized():
        return
    if hasattr(sys, "last_value"):  # an uncaught exception
        if not ours or placement.launched().launcher == "MPICH":  # Hydra may overlook a plain exit
            run.set_abort_status(1)
        return
    _warn_of_a_long_wait()
    if not ours:
        run.set_abort_status(bool(abandoned))
    elif not connected:  # no barrier, so no time limit: another rank may still be working
        MPI.Finalize()
    else:
        if not abandoned:  # or the barrier could wait for a rank that is stuck
            _await_all()
        with contextlib.suppress(Exception):  # the script may have closed it
            sys.stdout.flush()
        with kill_after("MPI_Finalize", _FINALIZE_SECONDS, "The script had ended, so this rank is killed."):
            MPI.Finalize()
