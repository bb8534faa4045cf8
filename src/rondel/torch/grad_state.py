"""What is known of each parameter's gradient between reductions.

Reducing must be repeatable: a loop may add another backward pass to a gradient that is already reduced. An
average over all ranks is that by itself. A sum, or an average with joined ranks, is first turned back into
this rank's share of it.
"""

import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from rondel.runtime import layouts
from rondel.torch import no_compile
from rondel.transport.packing import raw
from rondel.transport.routes import NATIVE

if NATIVE:
    from rondel import _core

_TRADE_BYTES = 64 << 10  # less is quicker to copy


def _nothing() -> None:
    return None


class Watch:
    """One for each parameter, however many optimizers hold it."""

    def __init__(self, param: Tensor) -> None:
        self.param = weakref.ref(param)
        self.passes = 0  # backward passes since the last step
        self.version = -1  # of the gradient, when backward or a reduction last wrote it
        self.reduced: Callable[[], Tensor | None] = _nothing  # the gradient, while it holds a reduction
        self.share = 1.0  # the factor that turns that reduction into this rank's part of the next
        self.undo: tuple[weakref.ref[Tensor], Tensor] | None = None  # a gradient, and its way back to local
        self.spare: Tensor | None = None  # receives a reduction that was started early; see overlap.py
        self._accumulator: Any = None

    @no_compile.function
    def accumulated(self, param: Tensor) -> None:
        grad = param.grad
        if self.undo:
            self.restore(grad, writes=1)
        self.passes += 1
        self.reduced, self.version = _nothing, -1 if grad is None else grad._version

    def mark(self, grad: Tensor, share: float) -> None:
        self.reduced, self.share, self.version = weakref.ref(grad), share, grad._version
        param = self.param()
        if share != 1 and param is not None and param.requires_grad:
            node = torch.autograd.graph.get_gradient_edge(param).node
            if node is not self._accumulator:
                node.register_prehook(lambda _: self.unshare())
                self._accumulator = node

    def replaced(self) -> bool:
        """Whether another gradient may stem from this step's reduction, as in `p.grad = p.grad / 2`."""
        return self.passes > 0 and self.reduced is not _nothing

    def changed_while_local(self, grad: Tensor) -> bool:
        local = self.undo or (self.passes and self.reduced() is not grad)
        return bool(local) and grad._version != self.version

    def adopt(self, grad: Tensor) -> None:
        """Give `grad` the spare's values: by trading memory, if nothing else can see the gradient's."""
        spare = self.spare
        assert spare is not None
        alike = grad.dtype == spare.dtype and grad.stride() == spare.stride()
        if grad.is_cpu and grad.nbytes >= _TRADE_BYTES and alike:
            memory = grad.untyped_storage()
            unseen = torch._C._storage_Use_Count(memory._cdata) == 2  # but by `grad` and `memory`
            if unseen and memory.nbytes() == grad.nbytes and memory.resizable() and not memory.is_shared():
                self.spare, grad.data = grad.data, spare
                return
        grad.data.copy_(spare)

    def forget(self) -> None:
        self.passes, self.reduced, self.undo = 0, _nothing, None

    @no_compile.function
    def unshare(self) -> None:
        if self.share != 1 and (grad := self.reduced()) is not None:
            grad.data.mul_(self.share) if not grad.is_sparse else grad._values().data.mul_(self.share)
        self.reduced = _nothing

    def restore(self, grad: Tensor | None, writes: int = 0) -> None:
        """Take back a doubtful reduction, unless the user has cleared or changed its result."""
        if (
            self.undo
            and grad is not None
            and self.undo[0]() is grad
            and grad._version == self.version + writes
        ):
            self.unshare()
            grad.data.add_(self.undo[1])
        self.undo = None


_watches = WeakIdKeyDictionary()


def watch(param: Tensor, on_gradient: Callable[[Tensor], None]) -> Watch:
    if param not in _watches:
        found = Watch(param)

        def hook(param: Tensor) -> None:
            found.accumulated(param)
            on_gradient(param)

        if param.is_floating_point() or param.is_complex():
            trainable = param.requires_grad  # a frozen parameter takes no hook, yet may be thawed later
            with torch._C.DisableTorchFunctionSubclass():  # a lazy module's parameter would refuse
                param.requires_grad_(True).register_post_accumulate_grad_hook(hook)
                param.requires_grad_(trainable)
        _watches[param] = found
    return _watches[param]


def fingerprint(held: Sequence[tuple[Tensor, Watch]]) -> int:
    """Equal on ranks whose reduced gradients are still equal, after clipping for one."""
    on_cpu, on_device = [], []
    for grad, seen in held:
        values = grad._values() if grad.is_sparse else grad
        if not grad.is_cpu:  # reading these stalls the GPU, so look only after a known write
            on_device += [values.sum().real.double(), values.norm().double()] * (
                grad._version != seen.version or grad is not seen.reduced()
            )
        else:
            on_cpu.append(values if values.is_contiguous() else _in_memory_order(values))
    if on_device:
        on_cpu.append(torch.stack([value.to(on_device[0].device) for value in on_device]).cpu())
    if NATIVE:
        return _core.fingerprint([(values.data_ptr(), values.nbytes) for values in on_cpu])
    return hash(tuple(zlib.crc32(raw(values).numpy().data) for values in on_cpu))


def _in_memory_order(tensor: Tensor) -> Tensor:
    return layouts.plain(tensor.permute(tensor.dim_order()))
