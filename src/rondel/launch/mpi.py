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

from rondel import machine
from rondel.launch import carriers, keeper
from rondel.launch.job import Job, cores, passed_on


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
    defaults = {}
    if re.search(rb"Open ?(MPI|RTE)|IBM Spectrum", version):
        line = ["--allow-run-as-root", "--oversubscribe", "--tag-output", "-H", hosts]
        # As variables, these give way to the same settings in --mpi-args.
        defaults = {f"{prefix}_MCA_plm_rsh_args": " ".join(ssh) for prefix in ("OMPI", "PRTE")}
        defaults["PRTE_MCA_plm_ssh_args"] = " ".join(ssh)
        if interfaces := job.variables.get("HOROVOD_GLOO_IFACE"):
            defaults["OMPI_MCA_btl_tcp_if_include"] = interfaces
        for name in [*passed_on(job, remote=True), "RONDEL_TRANSPORT"]:
            line += ["-x", name] if name.isidentifier() and not name.startswith(("OMPI_", "SLURM_")) else []
    else:  # Hydra, which passes on all variables by itself
        line = ["-l", "-hosts", hosts]
        defaults = dict.fromkeys(
            ("HYDRA_LAUNCHER_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"), " ".join(ssh)
        )
        defaults = {} if job.through_srun else defaults
    bound = bool(binding) or any(word.lstrip("-") == "bind-to" for word in words)
    line += [*([] if bound else ["--bind-to", "none"]), *binding, *words, "-np", str(len(job.hosts))]
    mode = "bound" if bound else "bind" if job.bind else "free"
    variables = {name: value for name, value in defaults.items() if name not in os.environ}
    return dataclasses.replace(
        job,
        command=[mpirun, *line, *carriers.python("mpi"), mode, *job.command],
        hosts=["localhost"],
        variables={**variables, **job.variables, "RONDEL_TRANSPORT": "mpi"},
        through_srun=False,
        mpi_ranks=len(job.hosts),
    )


def main() -> None:
    """Stands between mpirun and each rank, to give it its cores and to clean up after it."""
    _, mode, *command = sys.argv
    outer = os.getpid()
    keeper.fork_under_keeper()
    os.setsid()  # mpirun kills the whole process group, so a second keeper stays outside it
    keeper.die_with(outer, keeper.ORPHANED)
    keeper.fork_under_keeper()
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
