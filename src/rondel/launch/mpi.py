"""`--mpi`: the job is one mpirun, since MPI serves only processes that its own launcher has started."""

import dataclasses
import importlib.util
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from typing import BinaryIO

from rondel import machine
from rondel.launch import carriers, keeper
from rondel.launch.agent import in_thread
from rondel.launch.job import Job, cores, passed_on
from rondel.launch.output import Stream


def missing() -> str | None:
    if not shutil.which("mpirun"):
        return "there is no mpirun on PATH."
    if not importlib.util.find_spec("mpi4py"):
        return "mpi4py is not installed (pip install mpi4py)."
    return None


def exported(words: Sequence[str]) -> dict[str, str]:
    """The variables that mpirun's `-x NAME=VALUE` sets."""
    pairs = (value.partition("=") for flag, value in itertools.pairwise(words) if flag == "-x")
    return {name: value for name, equals, value in pairs if name and equals}


def under_mpirun(job: Job, words: list[str], binding: list[str]) -> Job:
    mpirun = shutil.which("mpirun") or "mpirun"  # by its full path, Open MPI finds itself on the other hosts
    version = subprocess.run([mpirun, "--version"], capture_output=True, stdin=subprocess.DEVNULL).stdout
    hosts = ",".join(f"{name}:{count}" for name, count in Counter(job.hosts).items())
    ssh = carriers.ssh_options(job.ssh_port, job.ssh_identity_file)
    ssh += carriers.host_key_options(job.hosts[-1], ssh)
    if re.search(rb"Open ?(MPI|RTE)|IBM Spectrum", version):
        line = ["--allow-run-as-root", "--oversubscribe", "-H", hosts]
        # As variables, these give way to the same settings in --mpi-args.
        defaults = {f"{prefix}_MCA_plm_rsh_args": " ".join(ssh) for prefix in ("OMPI", "PRTE")}
        defaults["PRTE_MCA_plm_ssh_args"] = " ".join(ssh)
        if interfaces := job.variables.get("HOROVOD_GLOO_IFACE"):
            defaults["OMPI_MCA_btl_tcp_if_include"] = interfaces
        for name in [*passed_on(job, remote=True), "RONDEL_TRANSPORT", "RONDEL_RESTART_COUNT"]:
            line += ["-x", name] if name.isidentifier() and not name.startswith(("OMPI_", "SLURM_")) else []
    else:  # Hydra, which passes on all variables by itself
        line = ["-hosts", hosts]
        names = "HYDRA_LAUNCHER_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"
        defaults = {} if job.through_srun else dict.fromkeys(names, " ".join(ssh))
    bound = bool(binding) or any(word.lstrip("-") == "bind-to" for word in words)
    line += [*([] if bound else ["--bind-to", "none"]), *binding, *words, "-np", str(len(job.hosts))]
    mode = "bound" if bound else "bind" if job.bind else "free"
    labels = "labels" if job.labels or job.output_directory else "plain"  # they sort lines into the files
    variables = {name: value for name, value in defaults.items() if name not in os.environ}
    return dataclasses.replace(
        job,
        command=[mpirun, *line, *carriers.python("mpi"), labels, mode, *job.command],
        hosts=["localhost"],
        variables={**variables, **job.variables, "RONDEL_TRANSPORT": "mpi"},
        through_srun=False,
        mpi_ranks=len(job.hosts),
    )


def main() -> None:
    """Stands between mpirun and each rank, to give it its cores, label its lines and clean up after it."""
    rank = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("PMI_RANK", "0")
    outer = os.getpid()
    pipes = {1: os.pipe(), 2: os.pipe()}
    if not (child := os.fork()):
        for number, (_, writer) in pipes.items():
            os.dup2(writer, number)
        os.setsid()  # mpirun kills the whole process group, so the keeper stays outside it
        keeper.die_with(outer, keeper.ORPHANED)
        keeper.fork_under_keeper()
        _become_rank(sys.argv[2], sys.argv[3:])
    for number in keeper.PASSED_ON:
        signal.signal(number, lambda number, _: os.kill(child, number))
    threads = []
    for (reader, writer), name in zip(pipes.values(), ("stdout", "stderr"), strict=True):
        os.close(writer)
        prefix = f"[{rank}]<{name}>:" if sys.argv[1] == "labels" else ""
        threads.append(in_thread(_label, reader, getattr(sys, name).buffer, prefix.encode()))
    for thread in threads:
        thread.join()
    os._exit(keeper.shell_status(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))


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
    cpus, threads = cores(Job(command, [], bind=mode == "bind"), share, os.environ)
    if cpus:
        os.sched_setaffinity(0, cpus)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    for name in ("RONDEL_STORE", "RONDEL_SECRET"):  # mpirun's own, as the one process of the outer job
        os.environ.pop(name, None)
    try:
        os.execvpe(command[0], command, {**os.environ, **threads})
    except OSError as error:
        sys.exit(f"rondel: {command[0]!r} could not be started on {os.uname().nodename}: {error.strerror}.")
