"""All ranks of the current job, which is another one after each reset."""

from typing import Any

from rondel.runtime import job, objects


def current() -> job.Job:
    if not job.current:
        raise ValueError("Horovod has not been initialized; use hvd.init().")
    return job.current


def rank() -> int:
    return current().rank


def size() -> int:
    return current().size


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    return objects.broadcast(current().group(), obj, root_rank, name)


def allgather_object(obj: Any, name: str) -> list[Any]:
    return objects.allgather(current().group(), obj, name)
