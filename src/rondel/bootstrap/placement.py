"""Reads this process's rank and its job's size from the launcher's variables."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rondel.bootstrap import slurm
from rondel.errors import StartError
from rondel.system import lineage
from rondel.text.messages import say_once


@dataclass(frozen=True)
class Placement:
    launcher: str
    rank: int
    size: int
    local_size: int | None = None  # None where the launcher does not tell
    local_rank: int | None = None


@dataclass(frozen=True)
class _Launcher:
    name: str
    marker: str  # set by this launcher and no other
    rank: str
    size: str
    local_rank: str = ""
    local_size: str = ""
    job: tuple[str, ...] = ()  # equal on all ranks, and together different for any job beside this one


# A rank inherits the variables of every launcher around it, so the usual inner ones come first.
# fmt: off
_LAUNCHERS = (
    _Launcher("rondel", "RONDEL_STORE", "HOROVOD_RANK", "HOROVOD_SIZE", "", "HOROVOD_LOCAL_SIZE"),
    _Launcher("torchrun", "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE",
              ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")),
    _Launcher("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
              "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE",
              ("PMIX_NAMESPACE", "OMPI_MCA_orte_hnp_uri")),
    _Launcher("MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE",
              "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE", ("MPIRUN_HOST", "MPIRUN_ID")),
    _Launcher("MPICH", "MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS",
              ("I_MPI_HYDRA_UUID",)),
    _Launcher("PALS", "PALS_RANKID", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE",
              ("PALS_APID",)),
    _Launcher("Flux", "FLUX_TASK_RANK", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", "",
              ("FLUX_JOB_ID",)),
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, and is one process.
    _Launcher("srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "",
              ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEP_NODELIST")),
    # Set by hand, or by Kubernetes operators, for torch's env://.
    _Launcher("env", "RANK", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE",
              ("MASTER_ADDR", "MASTER_PORT")),
)
# fmt: on
MPI_LAUNCHERS = ("Open MPI", "MVAPICH", "MPICH", "PALS")
# How launchers that have no row number their tasks: PMIX_RANK, JSM_NAMESPACE_RANK, _CONDOR_PROCNO and so on.
_TASK_NUMBER = re.compile(
    r"(?!LOCAL_RANK|SLURM_|.*LORA)\w+_(RANK|RANKID|PROCID|PROCNO|NODE_INDEX|TASK_INDEX)"
    r"|JOB_COMPLETION_INDEX|ALPS_APP_PE|MP_CHILD|PMI_ID"
)

# Set from `init` to `shutdown`. It overrides the variables, which go stale after an elastic reset.
joined: Placement | None = None
# While `joined`: an allgather of small values, for packages that may not import the runtime.
gather: Callable[[object], list[object]]
# The same for any object that can be pickled, under the name by which reports know the call.
gather_objects: Callable[[object, str], list[object]]


def find() -> Placement:
    return joined or launched()


def launched() -> Placement:
    """What the launcher says, whatever has been joined since."""
    found = _candidates()
    if not (place := next(found, None)):
        _check_alone()
        return Placement("alone", 0, 1, 1)
    if place.launcher == "rondel" or "RANK" not in os.environ:
        return place
    # A task that starts several ranks itself, as with mp.spawn, numbers them in torch's variables.
    return next((inner for inner in found if inner.launcher == "env" and inner.size > place.size), place)


def by_launcher() -> bool:
    """Whether a launcher that has a row here has started this process. It says nothing of the others."""
    return any(os.environ.get(row.marker) for row in _LAUNCHERS)


def _candidates() -> Iterator[Placement]:
    for row in _LAUNCHERS:
        if not os.environ.get(row.marker) or (row.name == "srun" and _typed_in_srun_shell()):
            continue
        if absent := [name for name in (row.rank, row.size) if not os.environ.get(name)]:
            say_once(f"{row.marker} is set, but {absent[0]} is not, so it does not count as a launcher's.")
            continue
        rank, size = _number(row.rank), _number(row.size)
        if rank >= size:
            raise StartError(f"{row.rank}={rank} does not fit {row.size}={size}. Ranks count from 0.")
        local_size = _srun_local_size() if row.name == "srun" else _optional_number(row.local_size)
        yield Placement(row.name, rank, size, local_size, _optional_number(row.local_rank))


def _check_alone() -> None:
    """No launcher has given a rank and a size. Look for signs that one has started this process even so."""
    if os.environ.get("PALS_RANKID"):
        raise StartError(
            "PALS has started this process, but does not tell how many others. "
            "Pass the number of ranks, as in `mpiexec -n 8 --env PMI_SIZE=8`."
        )
    numbers = [
        name for name, value in os.environ.items() if value.isdecimal() and _TASK_NUMBER.fullmatch(name)
    ]
    # Lightning numbers the processes that it starts in this way, and passes their ranks to torch itself.
    by_lightning = numbers == ["NODE_RANK"] and {"LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys()
    if numbers and not by_lightning and not _typed_in_srun_shell():
        say_once(
            f"this process runs alone, though {min(numbers)}={os.environ[min(numbers)]} suggests a launcher "
            "that rondel does not know. For one job of all its tasks, give each RANK, WORLD_SIZE, "
            "MASTER_ADDR and MASTER_PORT. To run alone without this message, set RANK=0 and WORLD_SIZE=1."
        )


def job_name(launcher: str) -> str:
    """Tells this job from others of the same user; empty if nothing does. It is no secret."""
    (row,) = (row for row in _LAUNCHERS if row.name == launcher)
    if name := " ".join(filter(None, map(os.environ.get, row.job))):
        return name
    for pid in lineage.ancestors():  # Hydra exports no job name, but all its proxies have one --control-port
        words = lineage.command_line(pid)
        if "--control-port" in words and "pmi_proxy" in words[0]:
            return words[words.index("--control-port") + 1]
    return ""


def slurm_allocation() -> list[tuple[str, int]] | None:
    """The hosts of the Slurm job that this process is in, each with its number of tasks."""
    parts = [""]
    if "SLURM_HET_SIZE" in os.environ:
        parts = [f"_HET_GROUP_{n}" for n in range(_number("SLURM_HET_SIZE"))]
    variables = [(f"SLURM_JOB_NODELIST{part}", f"SLURM_TASKS_PER_NODE{part}") for part in parts]
    return [host for names in variables for host in slurm.tasks_by_host(*names)] or None


def srun_step() -> list[tuple[str, int]]:
    return slurm.tasks_by_host("SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE")


def _srun_local_size() -> int | None:
    if not (text := os.environ.get("SLURM_STEP_TASKS_PER_NODE")) or "SLURM_NODEID" not in os.environ:
        return None
    counts, node = slurm.expand_counts(text), _number("SLURM_NODEID")
    return counts[node] if node < len(counts) else None


def _typed_in_srun_shell() -> bool:
    """`srun -n 4 --pty bash` is a step of four tasks, yet a command typed there runs once."""
    if "SLURM_PTY_PORT" not in os.environ or "SLURM_TASK_PID" not in os.environ:
        return False
    command = "\0".join(lineage.command_line(_number("SLURM_TASK_PID")))
    return bool(re.fullmatch(r"([^\0]*/)?(ba|da|z|k|t?c|fi)?sh(\0-[^\0]*)*", command))


def _optional_number(name: str) -> int | None:
    """LOCAL_RANK=-1 is how many scripts say that there is none."""
    return _number(name) if os.environ.get(name, "").strip() not in ("", "-1") else None


def _number(name: str) -> int:
    text = os.environ[name].strip()
    if not re.fullmatch("[0-9]{1,9}", text):
        raise StartError(f"{name}={text!r} is not a whole number. Leave it as the launcher sets it.")
    return int(text)
