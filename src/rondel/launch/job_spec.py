"""What to run and where, and the environment that each rank gets."""

import math
import os
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from rondel.launch.hosts import Host, Slot
from rondel.system.machine import Share

_NEVER_PASSED = re.compile(r"OLDPWD|BASH_FUNC_.*|TORCHELASTIC_.*|RONDEL_WORKER", re.S)
_OF_ONE_HOST = re.compile(
    r"(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|HOSTNAME|SSH_(AUTH_SOCK|CLIENT|CONNECTION|TTY)"
    r"|SLURMD_NODENAME|SLURM_(NODEID|CPUS_ON_NODE|GPUS_ON_NODE)"
)


class LaunchError(RuntimeError):
    """The job could not be started."""


@dataclass(frozen=True)
class Elastic:
    """How many ranks an elastic job takes, and where it finds them."""

    first: int  # slots that it needs to start
    least: int
    most: int
    hosts: Sequence[Host] = ()  # if there is no script
    script: str | None = None
    slots: int = 1  # of a host that the script lists without any
    timeout: float = 600
    reset_limit: int | None = None
    cooldown: tuple[int, int] | None = None


@dataclass(frozen=True)
class JobSpec:
    command: Sequence[str]
    hosts: Sequence[str]  # by rank; an elastic job has none at the outset
    variables: Mapping[str, str] = field(default_factory=dict)  # beyond the launcher's own
    through_srun: bool = False
    ssh_port: int | None = None
    ssh_identity_file: str | None = None
    start_timeout: float = 30
    bind: bool = True
    output_directory: str | None = None
    labels: bool = True  # whether each line begins with its rank
    timestamps: bool = False
    verbose: bool = False
    mpi_ranks: int = 0  # if set, the one process is mpirun, which starts this many ranks
    elastic: Elastic | None = None
    max_restarts: int = 0
    durable: bool = False  # whether the ranks have a directory for checkpoints
    grace_time: float = 25
    hang_time: float = math.inf
    run_id: str = field(default_factory=lambda: str(uuid.uuid4()), compare=False)

    @property
    def size(self) -> int:
        """The number of ranks at the start."""
        return self.elastic.first if self.elastic else self.mpi_ranks or len(self.hosts)


def system_path(text: str) -> str:
    """`text` in a form that system calls accept. What the locale cannot encode, such as a config file's
    non-ASCII value under LC_ALL=C, becomes UTF-8."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode("utf-8", "surrogateescape"))
    return text


def portable(text: str) -> str:
    """The bytes that the system would see, as the Latin-1 text that agents expect."""
    return os.fsencode(system_path(text)).decode("latin-1")


def inherited() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _NEVER_PASSED.fullmatch(name)}


def passed_on(job: JobSpec, remote: bool) -> dict[str, str]:
    """What all ranks of a host get, on top of what their agent was started with."""
    ours = {
        name: value for name, value in inherited().items() if not (remote and _OF_ONE_HOST.fullmatch(name))
    }
    return {"PYTHONFAULTHANDLER": "1", **ours, "PYTHONUNBUFFERED": "1", **job.variables}


def identity(slot: Slot) -> dict[str, str]:
    """A rank's place, in the variables of horovodrun and of torchrun."""
    fields = "hostname", "rank", "size", "local_rank", "local_size", "cross_rank", "cross_size"
    values = {f"HOROVOD_{name.upper()}": getattr(slot, name) for name in fields}
    values |= {"HOROVOD_CONTROLLER": "gloo", "HOROVOD_CPU_OPERATIONS": "gloo"}
    values |= {"RANK": slot.rank, "WORLD_SIZE": slot.size}
    values |= {"LOCAL_RANK": slot.local_rank, "LOCAL_WORLD_SIZE": slot.local_size}
    values |= {"GROUP_RANK": slot.node_rank, "NODE_RANK": slot.node_rank, "GROUP_WORLD_SIZE": slot.nodes}
    values |= {"ROLE_NAME": "default", "ROLE_RANK": slot.rank, "ROLE_WORLD_SIZE": slot.size}
    return {name: str(value) for name, value in values.items()}


def for_attempt(job: JobSpec, restarts: int) -> JobSpec:
    values = {"RONDEL_RESTART_COUNT": str(restarts)}
    if not job.mpi_ranks:  # mpirun's ranks have none of torchrun's variables
        values |= {
            "TORCHELASTIC_RUN_ID": job.run_id,
            "TORCHELASTIC_RESTART_COUNT": str(restarts),
            "TORCHELASTIC_MAX_RESTARTS": str(job.max_restarts),
            "TORCHELASTIC_USE_AGENT_STORE": "False",  # rank 0 serves torch's store
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
        }
    return replace(job, variables={**values, **job.variables})


def cores(
    job: JobSpec, share: Share, environment: Mapping[str, str]
) -> tuple[list[int] | None, dict[str, str]]:
    """The CPUs that a rank is bound to, and its thread setting. Whatever the user has chosen stands."""
    asked = environment.get("OMP_NUM_THREADS") or environment.get("MKL_NUM_THREADS")
    threads = re.match(r"\s*(\d+)", asked or "")
    places_itself = (
        any(os.path.basename(word) in ("numactl", "taskset", "hwloc-bind") for word in job.command[:1])
        or environment.get("GOMP_CPU_AFFINITY")
        or "{" in environment.get("OMP_PLACES", "")
        or "proclist" in environment.get("KMP_AFFINITY", "")
    )
    bind = job.bind and not places_itself and not (threads and int(threads[1]) > len(share.cpus))
    return share.cpus if bind else None, {} if asked else {"OMP_NUM_THREADS": str(share.threads)}
