"""Reduces the gradients of one optimizer, and decides with the other ranks when that is needed."""

import warnings
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rondel.agreement.events import MOST_TENSORS
from rondel.runtime import collectives, layouts, reductions
from rondel.runtime.group import Group
from rondel.runtime.reductions import Op
from rondel.torch import grad_state
from rondel.torch.compression import Compression
from rondel.torch.grad_state import Watch
from rondel.torch.process_sets import ProcessSet, refuse

_ABSENT, _DENSE = 0, 1  # a sparse gradient is _DENSE plus its number of sparse dimensions
_namesakes: Counter[int] = Counter()


def bookmark_names() -> Callable[[Callable[[], object]], None]:
    """For a job that is formed anew, whose old and new workers must give their optimizers the same names.

    The result calls a function, whose optimizers replace the first of their kind. It then names further
    optimizers as if none had been made since the bookmark.
    """
    known = _namesakes.copy()

    def go_back(replace: Callable[[], object]) -> None:
        _namesakes.clear()
        replace()
        _namesakes.clear()
        _namesakes.update(known)

    return go_back


@dataclass
class Options:
    compression: Any
    passes: int
    op: Op
    sparse_as_dense: bool
    process_set: ProcessSet


class Gradients:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        names: dict[int, str],
        options: Options,
        on_gradient: Callable[[Tensor], None],
        original: str = "",
    ) -> None:
        self.optimizer, self.options = optimizer, options
        self.params: list[Tensor] = []
        self.watches: list[Watch] = []
        self._names, self._on_gradient = names, on_gradient
        self._ids: list[int] = []
        self._outlined: tuple[list[Any], int | None] = [], None
        self.refresh()
        # Optimizers match across ranks by what they hold, so one rank may have others besides.
        # Copies of an `original` count apart, since one rank may keep some as its best state so far.
        traits = [sorted(names.values()), options.process_set.process_set_id, original]
        digest = zlib.crc32(repr(traits).encode())
        _namesakes[digest] += 1
        self.name = f"{digest:08x}.{_namesakes[digest]}"

    def refresh(self) -> None:
        """Follow changes to the optimizer's parameter groups."""
        params = [param for group in self.optimizer.param_groups for param in group["params"]]
        if (ids := [*map(id, params)]) != self._ids:
            unique = dict(zip(ids, params, strict=True)).values()
            for gone in self._names.keys() - ids:  # a new parameter may get its id, and on one rank only
                del self._names[gone]
            self.params = sorted(unique, key=lambda param: self._names.get(id(param), ""))
            self.watches = [grad_state.watch(param, self._on_gradient) for param in self.params]
            self._ids = ids

    def forget(self) -> None:
        for watch in self.watches:
            watch.forget()

    def due(self) -> bool:
        """Whether a backward pass has just completed these gradients."""
        passes = self.options.passes
        return any([watch.passes >= passes and watch.reduced() is None for watch in self.watches])

    def presence(self) -> bytes:
        grads = [param.grad for param in self.params]
        return bytes([_ABSENT if g is None else _DENSE + (g.is_sparse and g.sparse_dim()) for g in grads])

    def outline(self) -> int | None:
        """If all members have the same one, and not None, `reduce` needs no agreement of its own."""
        if self.options.compression is not Compression.none:
            return None
        traits = [None if (grad := param.grad) is None else layouts.traits(grad) for param in self.params]
        if traits != self._outlined[0]:
            grads = [param.grad for param in self.params if param.grad is not None]
            digest = None
            if () not in traits and all(map(layouts.is_dense, grads)):
                reductions.check(self.options.op, grads)
                digest = zlib.crc32(repr([traits, self.options.op]).encode())
            self._outlined = traits, digest
        return self._outlined[1]

    def synchronize(self, loss: float | None = None) -> float | None:
        """Make sure that all members hold the reduced gradients. Returns `loss`, reduced as they are."""
        group = self.options.process_set._group or refuse(self.options.process_set)
        self.refresh()
        held = [
            (grad, watch)
            for param, watch in zip(self.params, self.watches, strict=True)
            if (grad := param.grad) is not None
        ]
        unseen = [(grad, watch) for grad, watch in held if watch.reduced() is not grad]
        fresh = not all([watch.replaced() for _, watch in unseen])
        mark = None if fresh else grad_state.fingerprint(held)
        call = group.call("optimizer step", self.name, note=(mark, self.presence(), loss))
        marks, presences, losses = zip(*group.engine.run(call).values(), strict=True)
        if None in marks or len(set(marks)) > 1 or len(set(presences)) > 1:
            if any(watch.changed_while_local(grad) for grad, watch in held):
                warnings.warn(_CHANGED_TOO_EARLY, stacklevel=4)
            self.reduce(group, presences)
        else:
            for grad, watch in unseen:
                watch.mark(grad, watch.share)
        for watch in self.watches:
            watch.passes, watch.undo = 0, None
        if None in losses:
            return loss
        return sum(sorted(losses)) / (1 if self.options.op.name == "Sum" else group.size)

    def reduce(
        self,
        group: Group,
        presences: Sequence[bytes],
        doubtful: bool = False,
        ready: Container[Watch] = (),
        agreed: bool = False,
    ) -> None:
        """Reduce every gradient that some member has. A `doubtful` reduction can be taken back.

        Those that are `ready` have been reduced into their spares. `agreed` is for use inside a call's
        `perform`, where all members have shown the same `outline`.
        """
        kinds = presences[0] if len(set(presences)) == 1 else _combine(presences, len(self.params))
        dense: list[tuple[Tensor, Watch, int]] = []
        sparse = dense.copy()
        for param, watch, kind in zip(self.params, self.watches, kinds, strict=True):
            if kind != _ABSENT:
                if watch.undo:
                    watch.restore(param.grad)
                watch.unshare()
                (dense if kind == _DENSE else sparse).append((param, watch, kind))
        name, active = self.options.op.name, len(presences)
        share = {"Average": group.size / active, "Sum": 1 / active}.get(name, 1.0)
        grads = _dense_gradients([param for param, _, _ in dense])
        before = [grad.detach().clone() for grad in grads] if doubtful else ()
        rest = [grad for (_, watch, _), grad in zip(dense, grads, strict=True) if watch not in ready]
        if agreed:
            for batch in _batches(rest):
                reductions.allreduce(group, self.options.op, batch, batch)
        else:
            self.reduce_dense(group, rest, self.options.op)
        for (_, watch, _), grad in zip(dense, grads, strict=True):
            if watch in ready:
                watch.adopt(grad)
            watch.mark(grad, share)
        for (_, watch, _), grad, local in zip(dense, grads, before, strict=False):
            watch.undo = weakref.ref(grad), local.sub_(grad.detach(), alpha=share)
        for param, watch, kind in sparse:
            param.grad = self._reduce_sparse(group, param, kind - _DENSE)
            watch.mark(param.grad, share)

    def reduce_dense(self, group: Group, tensors: list[Tensor], op: Op) -> None:
        """In place, through the compressor."""
        compression = self.options.compression
        for batch in _batches(tensors):
            if compression is Compression.none:
                group.engine.run(collectives.allreduce(group, "gradients", batch, batch, op))
                continue
            with torch.no_grad():
                packed, contexts = zip(*[compression.compress(each.detach()) for each in batch], strict=True)
                group.engine.run(collectives.allreduce(group, "gradients", packed, packed, op))
                for tensor, result, context in zip(batch, packed, contexts, strict=True):
                    tensor.data.copy_(compression.decompress(result, context))

    def _reduce_sparse(self, group: Group, param: Tensor, dimensions: int) -> Tensor:
        grad, op = param.grad, self.options.op
        if grad is None:
            indices = param.new_empty((dimensions, 0), dtype=torch.int64)
            values = param.new_empty((0, *param.shape[dimensions:]))
            grad = torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=False)
        if self.options.sparse_as_dense or op.name not in ("Average", "Sum"):
            self.reduce_dense(group, [dense := grad.detach().to_dense()], op)
            return dense.to_sparse(dimensions)
        call = collectives.sparse_allreduce(group, "gradients", grad.detach(), op)
        return group.engine.run(call).coalesce()


_CHANGED_TOO_EARLY = (
    "gradients were changed in place before they were averaged, which gives another result than one process "
    "unless the change is a plain scaling. This happens when a step has fewer backward passes than "
    "backward_passes_per_step, or than on another rank. Call optimizer.synchronize() before clipping."
)


def _combine(presences: Sequence[bytes], count: int) -> bytes:
    """A gradient is dense if it is on any rank. Ranks with different parameters will disagree later."""
    columns = zip(*[each.ljust(count, b"\0")[:count] for each in presences], strict=True)
    return bytes([_DENSE if _DENSE in kinds else max(kinds) for kinds in columns])


def _dense_gradients(params: list[Tensor]) -> list[Tensor]:
    """Each parameter's gradient, as a dense tensor that shares no memory with another."""
    grads = []
    for param in params:
        if (grad := param.grad) is None or grad.is_sparse:
            grad = param.grad = torch.zeros_like(param) if grad is None else grad.to_dense()
        grads.append(grad)
    end = 0  # autograd hands two parameters views of one tensor, if the loss only sees their sum
    for start, index in sorted([(grad.data_ptr(), index) for index, grad in enumerate(grads)]):
        grad = grads[index]
        if start < end or 0 in grad.stride():
            grads[index] = params[index].grad = grad.clone()
        else:
            end = start + grad.nbytes
    return grads


def _batches(tensors: list[Tensor]) -> Iterable[list[Tensor]]:
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        by_device.setdefault(tensor.device, []).append(tensor)
    for alike in by_device.values():
        for start in range(0, len(alike), MOST_TENSORS):
            yield alike[start : start + MOST_TENSORS]
