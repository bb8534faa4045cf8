"""Blocking collectives on one host that are prepared once, and then repeated from the tensors' addresses.

Checking, splitting and describing the tensors anew would take as long as moving a megabyte.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from rondel.agreement import events
from rondel.agreement.client import PATIENCE
from rondel.runtime import collectives
from rondel.runtime.call import Call, keep_notes
from rondel.runtime.group import Group
from rondel.runtime.reductions import Op
from rondel.transport.routes import NATIVE

if NATIVE:
    from rondel import _core
    from rondel.transport import shm

_MOST_CACHED = 1024


def allreduce(group: Group, name: str | None, source: Tensor, target: Tensor, op: Op) -> None:
    """`target` is `source`, or `torch.empty_like(source)`."""
    if not group.engine.run_cached(group, name, op, source, target):
        _run(group, name, op, source, target, partial(_allreduce, group, name, op))


def _allreduce(group: Group, name: str | None, op: Op, source: Tensor, target: Tensor) -> Call:
    return collectives.allreduce(group, name, [source], [target], op)


def exchange(group: Group, make: Callable[..., Call], target: Tensor, source: Tensor) -> None:
    """An allgather or an even alltoall of single tensors. `make(group, target, source)` builds it."""
    if not group.engine.run_cached(group, variant := (target.dtype, target.shape), make, source, target):
        _run(group, variant, make, source, target, lambda source, target: make(group, target, source))


def _run(
    group: Group, name: Any, op: Any, source: Tensor, target: Tensor, build: Callable[..., Call]
) -> None:
    """Make the call in the ordinary way, and cache it if the native core can repeat it."""
    call, host, fast_path = build(source, target), group.routes.host, group.engine.fast_path
    reduces = isinstance(op, Op)
    possible = op.has_kernel() if reduces else not call.note or source.nbytes == target.nbytes
    if possible and host and fast_path and group.routes.local and source.nbytes and not source.is_complex():
        key = group, call.key[2] if reduces else name, op, source.dtype, source.shape
        if key not in fast_path.cached and source.is_cpu:
            if len(fast_path.cached) >= _MOST_CACHED:
                fast_path.cached.clear()
            # As a note, False means what None does. It tells a rank that has staged its operand from one
            # on the ordinary path.
            entry = events.encode(events.POST, call.key, call.spec, False if reduces else call.note)
            record, members = (
                Call(call.key, call.spec, None, keep_notes),
                host.transport(group.members).native,
            )
            cached = _core.CachedCall(
                record, build, host.log, members, entry, PATIENCE, source.nbytes, target.nbytes
            )
            if reduces:
                cached.reduce_with(shm.kernel(source.dtype, op.reduction(group.size)))
            fast_path.cached[key] = cached
    group.engine.run(call)
