"""Records what happens to each parameter's `.grad` between reductions.

A loop may add a backward pass to a gradient that is already reduced, so reducing must be repeatable. An
average over all ranks is. A sum, or an average with joined ranks, is first scaled back to this rank's share.
"""

import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from rondel.compat import autograd
from rondel.compat.serialization import max_all, norm_all, sparse_parts
from rondel.runtime import layouts
from rondel.torch import no_compile
from rondel.torch.grad_check import GradRecord
from rondel.transport.packing import raw
from rondel.transport.routes import NATIVE

if NATIVE:
    from rondel import _core

# A gradient as it would be without its last reductions. The key is the checksum of the last reduction that it
# does contain, or 0 for none.
Backups = dict[int, Tensor | None]
_CLEARED = GradRecord(in_step=True, edited=True, discarded=True)


class GradState:
    """One for each parameter. The parameter's hooks own it, so it refers to tensors and listeners weakly."""

    def __init__(self, param: Tensor) -> None:
        self.listeners: list[weakref.ref[Any]] = []  # each is told of new gradients; see backward_hook.py
        self.spare: Tensor | None = None  # receives a bucket's reduction; see overlap.py
        self._param: Callable[[], Any] = weakref.ref(param)
        self._grad: Callable[[], Tensor | None] = lambda: None  # as a pass or a reduction last left it
        self._version = -1
        self.passes = 0  # that have reached it in this step
        self._prehook: RemovableHandle | None = None
        self.reset()

    def reset(self, share: float = 1.0, grad: Tensor | None = None, in_step: bool = False) -> None:
        """Start afresh, with `grad` as the result of a reduction."""
        self.share = share  # the factor that turns that result into this rank's part of the next reduction
        self.reduced = grad is not None  # whether the gradient may be that result, not yet scaled
        self.in_step = in_step  # whether the reduction was in this step
        self.local = False  # whether a pass has added to the gradient since
        self.backups: Backups = {}
        self.record: GradRecord | None = None
        self._previous = 0  # the checksum of the reduction before
        self._expected: int | None = None  # the result's checksum, where a write through `.data` matters
        self._adding = False  # whether the result is in doubt, and its pass added to a local gradient
        if grad is not None:
            self._grad, self._version = weakref.ref(grad), autograd.version(grad)

    def mark_reduced(self, grad: Tensor, share: float, backups: Any = None, adding: bool = False) -> None:
        previous = self.record.checksum if self.record else 0
        self.reset(share, grad, in_step=True)
        self._previous = previous
        if backups:
            self.backups, self._expected, self._adding = (
                backups,
                self._checksum(grad),
                adding and not previous,
            )

    def end_step(self, by_hand: bool) -> None:
        """`by_hand` tells that the step had no backward pass, so the next may write through `.data`."""
        self.reset(self.share, grad := self._param().grad if self.reduced else None)
        self.passes = 0
        if by_hand and self.share != 1 and grad is not None:
            self._expected = self._checksum(grad)

    def mark_cleared(self) -> None:
        if self.in_step:
            self.record, self.backups, self.reduced, self.local = _CLEARED, {}, False, False
        else:
            self.reset()

    def edited(self, grad: Tensor, writes: int = 0) -> bool:
        """Whether the script has written to the gradient or replaced it. This misses `.data`."""
        return grad is not self._grad() or autograd.version(grad) != self._version + writes

    def edits(self, grad: Tensor | None) -> int:
        """As a number: whether the gradient is missing or replaced, or else how often it was written to."""
        if grad is None or grad is not self._grad():
            return int(grad is None)
        return 2 + autograd.version(grad) - self._version

    def may_be_reduced(self, grad: Tensor) -> bool:
        """If this holds on all ranks, and their values are equal, then `grad` is reduced."""
        if self.local or self.in_step:
            return not self.local
        if not self.reduced or self.edited(grad):
            return False
        return self._expected is None or self._expected == self._checksum(grad)

    def edited_while_local(self) -> bool:
        """Whether the script has changed the gradient in place after a pass and before its reduction."""
        if not self.local or (grad := self._grad()) is None or grad is not self._param().grad:
            return False
        return self.edited(grad) and self._checksum(grad) not in (0, self.record and self.record.checksum)

    def inspect(self, added_to: bool) -> GradRecord | None:
        """Record what the script has done to the last reduction. Repeating this changes nothing."""
        grad, old, value = self._param().grad, self.record, 0
        replaced = grad is not self._grad()
        if grad is not None and (self.in_step or not replaced):  # a new step's new tensor is the rank's own
            # An untouched average on a GPU is not read, unless it is in doubt. All ranks give it 1.
            read = grad.is_cpu or self.share != 1 or self.edited(grad) or self._expected is not None
            value = self._checksum(grad) if read else 1
        if grad is None or (value == 0 and (replaced or self._expected != 0)):
            self.mark_cleared()
            return self.record
        edited = self.edited(grad) or (not self.local and self._expected not in (None, value))
        # Once a pass has added to the gradient, only a copy that is put back changes the record.
        if old and self.local and not (edited and (replaced or old.discarded or value == old.checksum)):
            return old
        if edited:
            self.backups = {}
        added_to |= bool(old and old.added_to and old.checksum == value)
        # A copy of a local gradient has no known checksum, so any edit before the next pass counts as one.
        put_back = edited and (value == self._previous or (self._adding and added_to))
        discarded = put_back or bool(old and old.discarded)
        self.reduced, summed = True, self.share != 1
        moments = _moments(grad) if summed and (edited or not added_to) else ()
        self.record = GradRecord(
            value, self.in_step, summed, edited, replaced, discarded, added_to, (*self.backups,), moments
        )
        return self.record

    def take_backups(self) -> Backups:
        """For `mark_reduced`: the oldest backup, and one from before the reduction that follows."""
        grad, key = self._param().grad, self.record.checksum if self.record else 0
        return dict([*[*self.backups.items()][:1], (key, None if grad is None else grad.detach().clone())])

    def restore(self, key: int) -> None:
        """Go back to a backup. Without one, the script has already put there what `key` describes."""
        param, backup = self._param(), self.backups.get(key)
        if backup is not None and not (backup.is_sparse or param.grad.is_sparse):
            param.grad.data.copy_(backup)
        elif key in self.backups:
            param.grad = backup
        elif key:
            self.to_share()
        self.reset(self.share, param.grad, self.in_step)
        self.reduced, self.local = False, param.grad is not None
        self.record = GradRecord(key, self.in_step, self.share != 1)

    def to_share(self) -> None:
        """Scale a sum back, so that it counts once in the next reduction."""
        if self.reduced and self.share != 1 and (grad := self._param().grad) is not None:
            _values(grad).data.mul_(self.share)
        self.reduced = False

    def _checksum(self, grad: Tensor) -> int:
        # Ranks may lay a gradient out differently, which must not make a sum look like a rank's own.
        by_rows = self.share != 1 and not grad.is_sparse
        return checksum([layouts.plain(grad) if by_rows else grad])

    @no_compile.function
    def before_gradient(self, _: Tensor) -> None:
        """This also runs under torch.autograd.grad, which leaves `.grad` alone, so it must only look."""
        if (self.in_step or self.share != 1) and self.inspect(added_to=True):
            if self._prehook:
                self._prehook.remove()
            if self.backups or (self.reduced and self.share != 1):
                accumulator = torch.autograd.graph.get_gradient_edge(self._param()).node
                self._prehook = accumulator.register_prehook(self._before_accumulate)

    @no_compile.function
    def _before_accumulate(self, increments: tuple[Tensor | None]) -> None:
        if self.reduced and self.record and self.record.edited and self.share != 1:
            self.backups = {0: self._param().grad.detach().clone()}  # in case the edit is this rank's own
        self.to_share()
        if increments[0] is not None:
            increment = increments[0].detach()
            for key, backup in self.backups.items():
                if backup is None or backup.is_sparse:  # a dense tensor cannot be added to a sparse one
                    self.backups[key] = increment.clone() if backup is None else increment + backup
                else:
                    backup.add_(increment)

    @no_compile.function
    def after_accumulate(self, param: Tensor) -> None:
        if (grad := param.grad) is None:
            return
        for reference in self.listeners:
            if listener := reference():
                listener.on_gradient(param, self)
        self._grad, self._version = weakref.ref(grad), autograd.version(grad)
        self.reduced, self.local, self.passes = False, True, self.passes + 1


_states = WeakIdKeyDictionary()


def of(param: Tensor) -> GradState:
    """The parameter's state, which all optimizers that hold the parameter share."""
    if param not in _states:
        state = GradState(param)
        if param.is_floating_point() or param.is_complex():
            autograd.add_hooks(param, state.before_gradient, state.after_accumulate)
        _states[param] = state
    return _states[param]


def checksum(grads: Iterable[Tensor]) -> int:
    """Equal on ranks whose gradients are equal, and 0 for zeros. On a GPU this makes the host wait."""
    on_cpu, on_device = [], []
    for grad in grads:
        values = _values(grad) if grad.is_sparse else grad
        if not grad.is_cpu:
            on_device.append(values)
        elif values.is_contiguous():
            on_cpu.append(values)
        else:
            on_cpu.append(layouts.plain(values.permute(values.dim_order())))
    if on_device:
        on_cpu.append(summary(on_device).cpu())
    if NATIVE:
        return _core.fingerprint([(values.data_ptr(), values.nbytes) for values in on_cpu])
    crc = start = 0xFFFFFFFF  # from this start, zeros leave a CRC unchanged
    for values in on_cpu:
        crc = zlib.crc32(raw(values).numpy().data, crc)
    return crc ^ start


@torch.no_grad()
def summary(grads: Iterable[Tensor]) -> Tensor:
    """Each gradient's norm and maximum, computed on its GPU with a few launches for all."""
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for grad in map(_values, grads):
        values = torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad
        alike.setdefault((values.device, values.dtype), []).append(values if values.numel() else values.sum())
    rows = []
    for (_, dtype), tensors in alike.items():
        norms = norm_all(tensors, 2, dtype=torch.promote_types(dtype, torch.float32))
        rows += [torch.stack(norms), torch.stack(max_all(tensors))]
    return torch.cat([row.to(rows[0].device) for row in rows]).add_(0.0)  # which turns -0.0 into 0.0


def _moments(grad: Tensor) -> tuple[float, float, float]:
    values = _values(grad).detach()
    total, norm = values.sum().real.item(), values.norm().item()
    return total, norm, norm * max(1e-4, 4 * torch.finfo(grad.dtype).eps)


def _values(grad: Tensor) -> Tensor:
    return sparse_parts(grad)[1] if grad.is_sparse else grad
