"""A blocking allgather or even alltoall that is repeated on one host, from addresses alone.

Checking, cutting and describing the tensors anew would take as long as moving a megabyte. This does for
them what csrc/shortcuts.h does for allreduce.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rondel.runtime import events
from rondel.runtime.engine import PATIENCE, Call
from rondel.runtime.group import Group

_REMEMBERED = 1024


class _Plan(NamedTuple):
    entry: bytes  # with its note, so ranks that append the same bytes agree on every size
    exchange: Callable[..., None]
    part: int  # bytes
    sent: range  # where each part starts in the input
    due: range  # and in the output


def _address(tensor: Tensor) -> int:
    """0 unless the tensor's memory holds its values as they are, in order."""
    dense = type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided
    if dense and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor.data_ptr()
    return 0


class Repeats:
    """Runs the calls that `build(group, output, tensor)` makes."""

    def __init__(self, group: Group, build: Callable[[Group, Tensor, Tensor], Call]) -> None:
        self._group, self._build = group, build
        self._plans: dict[Any, _Plan] = {}

    def run(self, output: Tensor, tensor: Tensor) -> None:
        group, engine = self._group, self._group.engine
        target, source = _address(output), _address(tensor)
        shapes = (output.dtype, output.shape, tensor.dtype, tensor.shape) if target and source else None
        met: Any = 0
        if plan := self._plans.get(shapes):
            entry, exchange, part, sent, due = plan
            with engine.lock:
                try:
                    if engine.quiet:
                        met = engine.log.meet(entry, len(entry), group.size, PATIENCE)
                    if not isinstance(met, int):
                        sources = [(source + at, part) for at in sent]
                        return exchange(sources, [(target + at, part) for at in due], part)
                    if met:  # the entry is in the log, but the others are late or have other things in mind
                        engine.adopt(call := self._build(group, output, tensor))
                except BaseException as error:
                    engine.abandon(error)
        if met:
            engine.wait(call)
            return
        call = self._build(group, output, tensor)
        if shapes and not plan:
            self._remember(shapes, call, tensor.nbytes, output.nbytes)
        engine.run(call)

    def _remember(self, shapes: Any, call: Call, sent: int, due: int) -> None:
        group, host = self._group, self._group.routes.host
        part = due // group.size
        uneven = call.note and sent != due  # only an alltoall has a note
        if uneven or not (host and group.routes.local and part):
            return
        if len(self._plans) >= _REMEMBERED:
            self._plans.clear()
        entry = events.encode(events.POST, call.key, call.spec, call.note)
        exchange = host.transport(group.members).native.exchange
        self._plans[shapes] = _Plan(entry, exchange, part, range(0, sent, part), range(0, due, part))
