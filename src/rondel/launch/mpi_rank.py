"""Stands between mpirun and each rank, to give it its cores, label its lines and clean up after it.

Arguments: `labels` or `plain`; `bind`, `free`, or `bound` if mpirun has bound it; the rank's command.
"""

import os
import signal
import sys
from typing import BinaryIO

from rondel.launch import reaper
from rondel.launch.job_spec import JobSpec, cores
from rondel.launch.output import Stream
from rondel.system import machine
from rondel.system.processes import in_thread, shell_status


def main() -> None:
    rank = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("PMI_RANK", "0")
    outer = os.getpid()
    pipes = {1: os.pipe(), 2: os.pipe()}
    if not (child := os.fork()):
        for number, (_, writer) in pipes.items():
            os.dup2(writer, number)
        os.setsid()  # mpirun kills the whole process group, so the reaper stays outside it
        reaper.die_with(outer, reaper.ORPHANED)
        reaper.fork_under_reaper()
        _become_rank(sys.argv[2], sys.argv[3:])
    for number in reaper.PASSED_ON:
        signal.signal(number, lambda number, _: os.kill(child, number))
    threads = []
    for (reader, writer), name in zip(pipes.values(), ("stdout", "stderr"), strict=True):
        os.close(writer)
        prefix = f"[{rank}]<{name}>:" if sys.argv[1] == "labels" else ""
        threads.append(in_thread(_label, reader, getattr(sys, name).buffer, prefix.encode()))
    for thread in threads:
        thread.join()
    os._exit(shell_status(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))


def _label(reader: int, file: BinaryIO, prefix: bytes) -> None:
    """mpirun's own labels land in the middle of lines that are written in pieces."""
    stream = Stream()
    while data := os.read(reader, 1 << 16) or b"\n" * stream.unfinished():
        closes, lines = stream.cut(data)
        for line in [b"\n"] * closes + [prefix + line for line in lines]:
            file.write(line)
            file.flush()


def _become_rank(mode: str, command: list[str]) -> None:
    rank = int(os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK") or os.environ.get("MPI_LOCALRANKID", "0"))
    size = int(os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") or os.environ.get("MPI_LOCALNRANKS", "1"))
    nodes, quota = machine.numa_nodes(), machine.cpu_quota()
    share = machine.share(nodes, 1, quota)[0] if mode == "bound" else machine.share(nodes, size, quota)[rank]
    cpus, threads = cores(JobSpec(command, [], bind=mode == "bind"), share, os.environ)
    if cpus:
        os.sched_setaffinity(0, cpus)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    for name in ("RONDEL_STORE", "RONDEL_SECRET"):  # meant for mpirun, the launcher's only rank
        os.environ.pop(name, None)
    try:
        os.execvpe(command[0], command, {**os.environ, **threads})
    except OSError as error:
        sys.exit(f"rondel: {command[0]!r} could not be started on {os.uname().nodename}: {error.strerror}.")
