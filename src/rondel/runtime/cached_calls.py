"""Blocking collectives on one host that are prepared once, and then repeated from the tensors' addresses.

Checking, splitting and describing the tensors anew would take as long as moving a megabyte.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from rondel.agreement import client, events
from rondel.runtime import collectives
from rondel.runtime.call import Call, keep_notes
from rondel.runtime.group import Group
from rondel.runtime.reductions import Op
from rondel.transport.routes import NATIVE

if NATIVE:
    from rondel import _core
    from rondel.transport import shm

MOST_CACHED = 1024


def allreduce(group: Group, name: str | None, source: Tensor, target: Tensor, op: Op) -> None:
    """`target` is `source`, or `torch.empty_like(source)`."""
    if not group.engine.run_cached(group, name, op, source, target):
        _run(group, name, op, source, target, partial(_allreduce, group, name, op), op)


def _allreduce(group: Group, name: str | None, op: Op, source: Tensor, target: Tensor) -> Call:
    return collectives.allreduce(group, name, [source], [target], op)


def broadcast(group: Group, name: str | None, tensor: Tensor, root: int) -> None:
    """In place. `root` is a rank of the job."""
    if not group.engine.run_cached(group, name, root, tensor, tensor):
        root = int(root) if root in group.members else root  # it may be a tensor, which can change
        _run(group, name, root, tensor, tensor, partial(_broadcast, group, name, root))


def _broadcast(group: Group, name: str | None, root: int, tensor: Tensor, _: Tensor) -> Call:
    return collectives.broadcast(group, name, [tensor], root)


def exchange(group: Group, make: Callable[..., Call], target: Tensor, source: Tensor, *op: Op) -> None:
    """An allgather, even alltoall or reducescatter, which `make(group, target, source, *op)` builds."""
    if not group.engine.run_cached(group, variant := (target.dtype, target.shape, op), make, source, target):
        _run(group, variant, make, source, target, partial(_exchange, group, make, op), *op)


def _exchange(group: Group, make: Callable[..., Call], op: tuple[Op, ...], *tensors: Tensor) -> Call:
    return make(group, *reversed(tensors), *op)


def prepare(
    group: Group, call: Call, source: Tensor, target: Tensor, op: Op | None = None, root: int | None = None
) -> "_core.CachedCall | None":
    """What repeats `call` on contiguous tensors like these, if the native core can."""
    host, kind = group.routes.host, call.spec[0]
    if not (host and group.routes.local and source.is_cpu and source.nbytes) or source.is_complex():
        return None
    if (op and not op.has_kernel()) or (kind == "alltoall" and source.nbytes != target.nbytes):
        return None
    # As a note, False means what None does. It tells a rank that has staged its operand from one on the
    # ordinary path.
    note = False if kind == "allreduce" else call.note if kind == "alltoall" else None
    entry, members = events.encode(events.POST, call.key, call.spec, note), host.transport(group.members)
    patience = group.engine.patience(call)
    native = _core.CachedCall(
        host.log, members.native, entry, client.scaled(patience, group.size), source.nbytes, target.nbytes
    )
    if op:
        native.reduce_with(shm.kernel(source.dtype, op.reduction(group.size)))
    if root is not None:
        native.broadcast_from(group.members.index(root))
    return native


def _run(
    group: Group,
    name: Any,
    variant: Any,
    source: Tensor,
    target: Tensor,
    build: Callable[..., Call],
    op: Op | None = None,
) -> None:
    """Make the call in the ordinary way, and cache it if the native core can repeat it."""
    call, fast_path = build(source, target), group.engine.fast_path
    if fast_path and group.routes.local:
        root = call.spec[1].get("root")
        key = group, call.key[2] or name, variant, source.dtype, source.shape
        if key not in fast_path.cached and (native := prepare(group, call, source, target, op, root)):
            if len(fast_path.cached) >= MOST_CACHED:
                fast_path.cached.clear()
            fast_path.cached[key] = native, Call(call.key, call.spec, None, keep_notes), build
    group.engine.run(call)
