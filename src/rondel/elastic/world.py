"""All ranks of the current job, which is another one after each reset."""

from collections.abc import Iterable
from typing import Any, cast

from torch import Tensor
from torch.optim import Optimizer

from rondel.agreement.notes import Notes
from rondel.bootstrap import elastic_client, placement
from rondel.compat import dynamo
from rondel.runtime import doors, job, objects


def current() -> job.Job:
    doors.join_postponed()
    if not job.current:
        raise ValueError(
            'Horovod has not been initialized; use hvd.init(), or init_process_group("rondel"). '
            'A script that asks for "nccl" or "gloo" needs `rondel run --adopt`.'
        )
    return job.current


def rank() -> int:
    return placement.launched().rank if doors.postponed else current().rank


def size() -> int:
    return placement.launched().size if doors.postponed else current().size


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    return objects.broadcast(current().group(), obj, root_rank, name)


def allgather_object(obj: Any, name: str) -> list[Any]:
    return objects.allgather(current().group(), obj, name)


def exchange(note: Any, name: str) -> Notes:
    """Each rank's `note`, a small and plain value. Equal notes cost the same at any size."""
    group = current().group()
    return cast(Notes, group.engine.run(group.call("elastic", name, note=note)))


def settle() -> None:
    """Collective. Raise unless all ranks' GPU calls have worked.

    An abort leaves garbage on peers too, which must not replace the last commit.
    """
    if joined := job.current:
        joined.engine.settle()
        if joined.routes.may_run_ahead or elastic_client.is_worker():
            exchange(None, "GPU calls")


def gather(note: Any, name: str, roots: tuple[int, ...]) -> dict[int, Any]:
    """Each rank's `note` on the `roots`, and nothing elsewhere. A rank that has joined has none.

    The roots are rank 0 and the first ranks of some hosts. The ranks of other hosts send to rank 0.
    """
    joined = current()
    me, engine, hosts = joined.rank, joined.engine, joined.info.hosts
    if me not in roots:
        first = hosts[joined.host_index][0]
        engine.run(joined.group((first if first in roots else 0, me)).call("elastic", name, note=note))
        return {}
    senders = [rank for host in hosts if me == (host[0] if host[0] in roots else 0) for rank in host]
    calls = {rank: engine.submit(joined.group((me, rank)).call("elastic", name)) for rank in senders[1:]}
    found = {me: note} | {
        rank: notes[rank] for rank, call in calls.items() if rank in (notes := engine.wait(call))
    }
    parts = objects.allgather(joined.group(roots), found, name) if len(roots) > 1 else [found]
    return {rank: each for part in parts for rank, each in part.items()}


def broadcast_tensors(named: Iterable[tuple[Any, Tensor]], root: int = 0) -> None:
    objects.broadcast_tensors(current().group(), named, root)


def broadcast_optimizer(optimizer: Optimizer) -> None:
    objects.broadcast_optimizer(current().group(), optimizer)


for _function in (
    current,
    rank,
    size,
    broadcast_object,
    allgather_object,
    exchange,
    settle,
    gather,
    broadcast_tensors,
    broadcast_optimizer,
):
    dynamo.disable(cast(Any, _function))  # a compiled step may commit
