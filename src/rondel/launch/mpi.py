"""Builds the mpirun command for `--mpi`. MPI works only in processes that its own launcher has started."""

import dataclasses
import importlib.util
import itertools
import os
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Sequence

from rondel.launch import agent_commands
from rondel.launch.job_spec import JobSpec, passed_on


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


def under_mpirun(job: JobSpec, words: list[str], binding: list[str]) -> JobSpec:
    mpirun = shutil.which("mpirun") or "mpirun"  # by its full path, Open MPI finds itself on the other hosts
    version = subprocess.run([mpirun, "--version"], capture_output=True, stdin=subprocess.DEVNULL).stdout
    hosts = ",".join(f"{name}:{count}" for name, count in Counter(job.hosts).items())
    ssh = agent_commands.ssh_options(job.ssh_port, job.ssh_identity_file)
    ssh += agent_commands.host_key_options(job.hosts[-1], ssh)
    if re.search(rb"Open ?(MPI|RTE)|IBM Spectrum", version):
        line = ["--allow-run-as-root", "--oversubscribe", "-H", hosts]
        # Set as variables, so that --mpi-args overrides them.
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
    labels = "labels" if job.labels or job.output_directory else "plain"  # labels pick each line's file
    variables = {name: value for name, value in defaults.items() if name not in os.environ}
    return dataclasses.replace(
        job,
        command=[mpirun, *line, *agent_commands.python("mpi_rank"), labels, mode, *job.command],
        hosts=["localhost"],
        variables={**variables, **job.variables, "RONDEL_TRANSPORT": "mpi"},
        through_srun=False,
        mpi_ranks=len(job.hosts),
    )
