"""The usual allreduce, of one contiguous tensor on one host with nothing else pending, as one native call."""

from torch import Tensor

from rondel.runtime import collectives, events
from rondel.runtime.engine import PATIENCE, Call
from rondel.runtime.group import Group
from rondel.runtime.reductions import Op
from rondel.transport.routes import NATIVE

if NATIVE:
    from rondel import _core
    from rondel.transport import shm

_REMEMBERED = 1024


def allreduce(group: Group, name: str | None, source: Tensor, target: Tensor, op: Op) -> None:
    """Blocking. `target` is `source`, or `torch.empty_like(source)`.

    `group.shortcut`, once there, does the same without this Python call.
    """
    if group.shortcut:
        group.shortcut(group, name, source, target, op)
    else:
        _general(group, name, source, target, op, is_new=group.routes.local)


def _general(group: Group, name: str | None, source: Tensor, target: Tensor, op: Op, is_new: bool) -> None:
    call = collectives.allreduce(group, name, [source], [target], op)
    if is_new:
        _remember(group, call, source, op)
    group.engine.run(call)


def _adopt(group: Group, name: str | None, source: Tensor, target: Tensor, op: Op) -> Call:
    """The shortcut has appended its entry, but the others are late or have other things in mind."""
    group.engine.adopt(call := collectives.allreduce(group, name, [source], [target], op))
    return call


def _remember(group: Group, call: Call, source: Tensor, op: Op) -> None:
    host, shortcut = group.routes.host, None
    if host and op.has_kernel() and not source.is_complex():
        kernel = shm.kernel(source.dtype, op.reduction(group.size))
        entry = events.encode(events.POST, call.key, call.spec, note=False)  # no layouts, as None says too
        native = host.transport(group.members).native
        shortcut = _core.Shortcut(host.log, native, kernel, entry, source.nbytes, PATIENCE)
    if not group.shortcut or len(group.shortcut.__self__.known) >= _REMEMBERED:
        group.shortcut = _core.Shortcuts(group.engine, _general, _adopt).allreduce
    group.shortcut.__self__.known[call.key[2], op, source.dtype, source.shape] = shortcut
