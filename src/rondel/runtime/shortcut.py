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
_UNKNOWN, _APPENDED, _DONE = -1, 1, 2


def allreduce(group: Group, name: str | None, source: Tensor, target: Tensor, op: Op) -> None:
    """Blocking. `target` is `source`, or `torch.empty_like(source)`."""
    engine, met = group.engine, _UNKNOWN
    if group.shortcuts:
        try:
            if (met := group.shortcuts.attempt(engine, name, op, source, target)) == _DONE:
                return
            if met == _APPENDED:
                engine.adopt(call := collectives.allreduce(group, name, [source], [target], op))
        except BaseException as error:
            engine.abandon(error)
        finally:
            if met == _APPENDED:
                engine.lock.release()
    if met == _APPENDED:
        engine.wait(call)
        return
    call = collectives.allreduce(group, name, [source], [target], op)
    if met == _UNKNOWN and group.routes.local:
        _remember(group, call, source, op)
    engine.run(call)


def _remember(group: Group, call: Call, source: Tensor, op: Op) -> None:
    host, shortcut = group.routes.host, None
    if host and op.has_kernel() and not source.is_complex():
        kernel = shm.kernel(source.dtype, op.reduction(group.size))
        entry = events.encode(events.POST, call.key, call.spec)
        shortcut = _core.Shortcut(
            host.log, host.transport(group.members).native, kernel, entry, source.nbytes, PATIENCE
        )
    if not group.shortcuts or len(group.shortcuts.known) >= _REMEMBERED:
        group.shortcuts = _core.Shortcuts(group.engine.lock)
    group.shortcuts.known[call.key[2], op, source.dtype, source.shape] = shortcut
