"""The usual allreduce, of one contiguous tensor on one host with nothing else pending, as one native call."""

from typing import Any

from torch import Tensor

from rondel.runtime import collectives, events
from rondel.runtime.engine import PATIENCE
from rondel.runtime.group import Group
from rondel.runtime.reductions import Op

_REMEMBERED = 1024
_DONE = 2


def _prepare(group: Group, name: str | None, source: Tensor, op: Op) -> Any:
    """A native shortcut for such calls, or False if they cannot take one."""
    if not group.routes.local or source.is_complex() or not op.has_kernel():
        return False
    from rondel import _core
    from rondel.transport import shm

    assert group.routes.host
    call = collectives.allreduce(group, name, [source], [source], op)
    kernel = shm.kernel(source.dtype, op.reduction(group.size))
    native = group.routes.host.transport(group.members).native
    entry = events.encode(events.POST, call.key, call.spec)
    return _core.Shortcut(group.routes.host.log, native, kernel, entry, source.nbytes, PATIENCE)


def allreduce(group: Group, name: str | None, source: Tensor, target: Tensor, op: Op) -> None:
    """Blocking. `target` is `source`, or `torch.empty_like(source)`."""
    engine = group.engine
    try:
        address = source.is_cpu and source.is_contiguous() and source.data_ptr()
    except (AttributeError, RuntimeError):  # not a dense tensor, as the general path will say
        address = 0
    if address:
        key = name, op, source.dtype, source.shape
        if (shortcut := group.shortcuts.get(key)) is None:
            if len(group.shortcuts) >= _REMEMBERED:
                group.shortcuts.clear()
            shortcut = group.shortcuts[key] = _prepare(group, name, source, op)
        call = None
        with engine.lock:
            if shortcut and engine.quiet:
                try:
                    met = shortcut.run(address, address if target is source else target.data_ptr())
                    if met == _DONE:
                        return
                    if met:
                        engine.adopt(call := collectives.allreduce(group, name, [source], [target], op))
                except BaseException as error:
                    engine.abandon(error)
        if call:
            engine.wait(call)
            return
    engine.run(collectives.allreduce(group, name, [source], [target], op))
