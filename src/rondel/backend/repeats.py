"""A repeated allgather or even alltoall within one host, from addresses alone.

Checking and cutting the tensors anew would take as long as moving a megabyte.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rondel.runtime.engine import Call, Notes
from rondel.runtime.group import Group

_REMEMBERED = 1024


def _address(tensor: Tensor) -> int:
    """0 unless the tensor's memory holds its values as they are, in order."""
    if type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided:
        return (
            tensor.data_ptr() if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()) else 0
        )
    return 0


class Repeats:
    """Makes the calls that `build(group, output, tensor)` makes."""

    def __init__(self, group: Group, build: Callable[[Group, Tensor, Tensor], Call]) -> None:
        self._group, self._build = group, build
        self._known: dict[Any, Any] = {}

    def call(self, output: Tensor, tensor: Tensor) -> Call:
        group, target, source = self._group, _address(output), _address(tensor)
        if not (target and source):
            return self._build(group, output, tensor)
        shapes = output.dtype, output.shape, tensor.dtype, tensor.shape
        if not (known := self._known.get(shapes)):
            call = self._build(group, output, tensor)
            self._remember(shapes, call, output.nbytes, tensor.nbytes)
            return call
        key, spec, note, exchange, part, sent, due = known

        def perform(notes: Notes) -> None:
            if note and [*notes.values()].count(note) < group.size:
                self._build(group, output, tensor).perform(notes)
            else:
                exchange([(source + at, part) for at in sent], [(target + at, part) for at in due], part)

        return Call(key, spec, note, perform)

    def _remember(self, shapes: Any, call: Call, due: int, sent: int) -> None:
        group, part = self._group, due // self._group.size
        if part and (sent == due or not call.note) and group.routes.share_memory(group.members):
            assert group.routes.host
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            exchange = group.routes.host.transport(group.members).native.exchange
            starts = range(0, sent, part), range(0, due, part)
            self._known[shapes] = call.key, call.spec, call.note, exchange, part, *starts
