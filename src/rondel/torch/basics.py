"""Horovod's init and shutdown, this rank's identity, and what this installation can do."""

import functools
import os
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import Any

import torch

from rondel.bootstrap import elastic_client, placement
from rondel.runtime import doors, job
from rondel.torch import handles, process_sets
from rondel.torch.process_sets import ProcessSet

__all__ = ["init", "is_initialized", "shutdown", "start_timeline", "stop_timeline"]
__all__ += ["cross_rank", "cross_size", "is_homogeneous", "local_rank", "local_size", "rank", "size"]
__all__ += ["ccl_built", "cuda_built", "ddl_built", "gloo_built", "mpi_built", "nccl_built", "rocm_built"]
__all__ += ["gloo_enabled", "mpi_enabled", "mpi_threads_supported"]

_DOOR = "horovod"


def init(comm: Any = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Join the job, or form one of a single rank if no launcher started this process. Collective.

    `comm` limits the job to a list of the launcher's ranks, or to an mpi4py communicator.
    """
    if is_initialized():
        return
    start = functools.partial(elastic_client.persist, lambda: _start(comm, process_sets))
    if comm is None and not process_sets and elastic_client.is_late() and elastic_client.job_is_training():
        _postpone(start)
    else:
        start()


def _postpone(start: Callable[[], None]) -> None:
    """So that nobody waits while a new worker sets up. It has the place that the launcher expects for it."""
    doors.postponed[_DOOR] = start
    process_sets.global_process_set.ranks = list(range(size()))


def _expected(name: str) -> int:
    return int(os.environ[f"HOROVOD_{name}"])


def _start(comm: Any, sets: Iterable[ProcessSet] | str | None) -> None:
    if isinstance(sets, str):
        if sets.lower() != "dynamic":
            raise ValueError(f'process_sets={sets!r} is not known. Pass a list of ProcessSet, or "dynamic".')
        os.environ["HOROVOD_DYNAMIC_PROCESS_SETS"], sets = "1", None
    only = None if comm is None or comm == [] else process_sets.ranks_of(comm)
    joined = job.enter(_DOOR, only=only)
    try:
        process_sets.register_global(joined.size)
        process_sets.register_all(list(sets or ()))
    except BaseException:
        shutdown()
        raise


def shutdown() -> None:
    """Leave the job. Collectives that need this rank then raise on the others. `init` may follow."""
    process_sets.unregister_all()
    handles.clear()
    doors.postponed.clear()
    job.leave(_DOOR)


def is_initialized() -> bool:
    return bool(doors.postponed) or (job.current is not None and _DOOR in job.current.doors)


def _job() -> job.Job:
    doors.join_postponed()
    if not job.current or not is_initialized():
        raise ValueError("Horovod has not been initialized; use hvd.init().")
    return job.current


def _cross_ranks() -> list[int]:
    mine = local_rank()
    return [rank for rank, (local, _) in enumerate(_job().info.local_places) if local == mine]


def rank() -> int:
    return _expected("RANK") if doors.postponed else _job().rank


def size() -> int:
    return _expected("SIZE") if doors.postponed else _job().size


def local_rank() -> int:
    return _expected("LOCAL_RANK") if doors.postponed else _job().info.local_places[rank()][0]


def local_size() -> int:
    return _expected("LOCAL_SIZE") if doors.postponed else _job().info.local_places[rank()][1]


def cross_rank() -> int:
    """This host's position among those that have a process with this local rank."""
    return _expected("CROSS_RANK") if doors.postponed else _cross_ranks().index(rank())


def cross_size() -> int:
    return _expected("CROSS_SIZE") if doors.postponed else len(_cross_ranks())


def is_homogeneous() -> bool:
    """Whether all hosts run equally many ranks."""
    return len({size for _, size in _job().info.local_places}) == 1


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Have rank 0 record its collectives as a trace that Perfetto opens."""
    _job().record(file_path, mark_cycles)


def stop_timeline() -> None:
    _job().record(None)


def mpi_built() -> bool:
    return find_spec("mpi4py") is not None


def gloo_built() -> bool:
    return torch.distributed.is_gloo_available()


def nccl_built() -> int:
    """NCCL's version code, or 0."""
    if not torch.distributed.is_nccl_available():
        return 0
    major, minor, patch = torch.cuda.nccl.version()[:3]
    return int(major * 10000 + minor * 100 + patch)


def cuda_built() -> bool:
    return torch.version.cuda is not None


def rocm_built() -> bool:
    return torch.version.hip is not None


def ddl_built() -> bool:
    return False


def ccl_built() -> bool:
    return False


def mpi_enabled() -> bool:
    """Whether an MPI launcher started the job and mpi4py is there, so that a script can use it."""
    return (
        is_initialized()
        and not doors.postponed
        and _job().info.launcher in placement.MPI_LAUNCHERS
        and mpi_built()
    )


def gloo_enabled() -> bool:
    return is_initialized() and not mpi_enabled()


def mpi_threads_supported() -> bool:
    if not mpi_enabled():
        raise ValueError("MPI is not in use. Install mpi4py and start the job with mpirun.")
    from mpi4py import MPI

    return MPI.Query_thread() == MPI.THREAD_MULTIPLE
