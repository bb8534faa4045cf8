"""The command lines that start an agent: here, through ssh, or through srun."""

import os
import shlex
import shutil
import subprocess
import sys

from rondel.bootstrap import slurm
from rondel.launch.job_spec import inherited, system_path
from rondel.system.processes import package_homes


def python(module: str) -> list[str]:
    """Runs `main` of one of the launcher's modules, whatever the directory and PYTHONPATH hold."""
    homes = ":".join(dict.fromkeys(package_homes()))
    path = "import os, sys; sys.path += sys.argv.pop(1).split(os.pathsep)"
    return [sys.executable, "-I", "-c", f"{path}; from rondel.launch.{module} import main; main()", homes]


def ssh_options(port: int | None, identity_file: str | None) -> list[str]:
    options = ["-o", "BatchMode=yes"]
    options += ["-p", str(port)] if port else []
    options += ["-i", system_path(identity_file)] if identity_file else []
    return options


def host_key_options(host: str, options: list[str]) -> list[str]:
    """Accept the key of a new host where ssh would ask, since nobody can answer its question."""
    if not shutil.which("ssh"):  # mpirun may not need ssh; if it is needed, starting it fails
        return []
    told = subprocess.run(["ssh", "-G", *options, "--", host], capture_output=True, stdin=subprocess.DEVNULL)
    return ["-o", "StrictHostKeyChecking=accept-new"] if b"stricthostkeychecking ask" in told.stdout else []


def ssh(host: str, options: list[str], module: str = "agent") -> list[str]:
    # A Python from `module load` needs LD_LIBRARY_PATH to start. The other variables travel on stdin.
    needed = [f"LD_LIBRARY_PATH={os.environ['LD_LIBRARY_PATH']}"] if "LD_LIBRARY_PATH" in os.environ else []
    remote = shlex.join(["exec", "env", *needed, *python(module)])
    return ["ssh", "-T", *options, *host_key_options(host, options), "--", host, remote]


def srun(host: str) -> list[str]:
    """One task with all that the allocation has on the node. The agent divides it."""
    step = ["--nodes=1", "--ntasks=1", f"--nodelist={host}", "--overlap", "--whole", "--cpu-bind=none"]
    for group in range(int(os.environ.get("SLURM_HET_SIZE", "0"))):
        if host in slurm.expand_hosts(os.environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{group}", "")):
            step.append(f"--het-group={group}")
    return ["srun", *step, "--mpi=none", "--export=ALL", "--chdir=/", "--job-name=rondel", *python("agent")]


def srun_environment() -> dict[str, str]:
    """srun reads sbatch's per-task requests as its own, and would give the agent just one task's part."""
    kept = ("SLURM_JOB_ID", "SLURM_CONF", "SLURM_JWT", "SLURM_CLUSTER", "SLURM_SPANK", "SLURM_NETWORK")
    return {
        name: value
        for name, value in inherited().items()
        if name.startswith(kept) or not name.startswith(("SLURM_", "SRUN_"))
    }
