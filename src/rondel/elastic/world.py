"""All ranks of the current job, which is another one after each reset."""

from collections.abc import Iterable
from typing import Any, cast

from torch import Tensor
from torch.optim import Optimizer

from rondel.compat import dynamo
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


def broadcast_tensors(named: Iterable[tuple[Any, Tensor]], root: int = 0) -> None:
    objects.broadcast_tensors(current().group(), named, root)


def broadcast_optimizer(optimizer: Optimizer) -> None:
    objects.broadcast_optimizer(current().group(), optimizer)


for _collective in broadcast_object, allgather_object, broadcast_tensors, broadcast_optimizer:
    dynamo.disable(cast(Any, _collective))  # a compiled step may commit
