"""Reduces the gradients of one optimizer, and decides with the other ranks when that is needed."""

import warnings
import weakref
import zlib
from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel.agreement.events import MOST_TENSORS
from rondel.agreement.notes import distinct, listed, mapped
from rondel.errors import MismatchError
from rondel.runtime import collectives, int8, layouts, profile, reductions
from rondel.runtime.group import Group
from rondel.runtime.lines import user_line
from rondel.runtime.reductions import Op
from rondel.text.tables import table
from rondel.torch import grad_check, grad_state, no_compile
from rondel.torch.compression import Compression, cast_of
from rondel.torch.grad_check import Decision, GradRecord, RankReport
from rondel.torch.grad_state import GradState
from rondel.torch.process_sets import ProcessSet, refuse
from rondel.torch.steady import Steady

# Given gradients by their states, it writes the results that it has into them, and returns those states.
Deliver = Callable[[dict[GradState, Tensor]], Container[GradState]]
_ABSENT, _DENSE = 0, 1  # a sparse gradient is _DENSE plus its number of sparse dimensions
_SAMPLE_SIZE = 256
_name_counts: Counter[int] = Counter()  # how many optimizers have been made with each digest


def bookmark_names() -> Callable[[Callable[[], object]], None]:
    """Lets the old and new workers of an elastic job give their optimizers the same names.

    Returns `go_back(replace)`. It calls `replace`, whose optimizers are named as if they were the process's
    first. Later ones are named as if none had been made since the bookmark.
    """
    known = _name_counts.copy()

    def go_back(replace: Callable[[], object]) -> None:
        _name_counts.clear()
        replace()
        _name_counts.clear()
        _name_counts.update(known)

    return go_back


@dataclass
class Options:
    compression: Any
    passes: int
    op: Op  # made from the next two, which are as the user gave them
    given_op: int
    predivide: float
    sparse_as_dense: bool
    process_set: ProcessSet


class Gradients:
    def __init__(self, optimizer: Optimizer, names: dict[int, str], options: Options, original: str) -> None:
        self.optimizer, self.options, self._names = optimizer, options, names
        self.params: list[Tensor] = []
        self.states: list[GradState] = []
        self.passes = 0  # since the last zero_grad or synchronize
        self.feedback = int8.Feedback() if options.compression is Compression.int8 else None
        self.steady = Steady()
        self._ids: list[int] = []
        self._listeners: list[weakref.ref[Any]] = []
        self._outlined: tuple[list[Any], int | None] = [], None
        self._history: deque[str] = deque(maxlen=6)  # this step's calls, for errors
        self._passes_since = 0  # since the last reduction
        self._first: tuple[Tensor, GradState] | None = None  # the parameter that the last pass reached first
        self._sample: Tensor | None = None  # a copy of part of its gradient, as that pass left it
        self._synchronized = self._undone = False  # in this step
        self._by_hand = True  # whether this step has had no pass
        self.refresh()
        # Optimizers match across ranks by what they hold, so one rank may have others besides.
        # Copies of an `original` count apart, since one rank may keep some as its best state so far.
        traits = [sorted(names.values()), options.process_set.process_set_id, original]
        digest = zlib.crc32(repr(traits).encode())
        _name_counts[digest] += 1
        self.name = f"{digest:08x}.{_name_counts[digest]}"

    def refresh(self) -> None:
        """Follow changes to the optimizer's parameter groups."""
        params = [param for group in self.optimizer.param_groups for param in group["params"]]
        if (ids := [*map(id, params)]) != self._ids:
            unique = dict(zip(ids, params, strict=True)).values()
            for gone in self._names.keys() - ids:  # a new parameter may get its id, and on one rank only
                del self._names[gone]
            self.params = sorted(unique, key=lambda param: self._names.get(id(param), ""))
            self.states, self._ids = [*map(grad_state.of, self.params)], ids
            self.listen()

    def listen(self, *listeners: Any) -> None:
        """Have each told of these parameters' new gradients, for as long as it lives."""
        self._listeners += map(weakref.ref, listeners)
        for state in self.states:
            state.listeners = [each for each in dict.fromkeys(state.listeners + self._listeners) if each()]

    def clear(self) -> None:
        """The script calls zero_grad."""
        self.refresh()
        if self._synchronized:  # GradScaler has skipped the step, or the loop steps in another way
            self.end_step()
        for state in self.states:
            if state.in_step or state.local or state.share != 1:
                state.mark_cleared()
        self.passes, self._sample, self.steady.alone = 0, None, False
        self._history.append("zero_grad()")

    def begin_pass(self, param: Tensor, state: GradState) -> bool:
        """`param` has just got its gradient. Returns whether the pass began with cleared gradients."""
        # Whether `param` has had a gradient may differ between ranks. The last pass's has had one on all.
        last, last_state = self._first or (param, state)
        self.passes += 1
        self._passes_since += 1
        self._first, self._by_hand, self.steady.alone = (param, state), False, False
        self.steady.regular &= self.passes <= self.options.passes
        return self.passes == 1 and (last.grad is None or last_state.edited(last.grad, writes=last is param))

    def end_pass(self, line: str) -> None:
        """Sample a gradient, by which `step` can tell clipping from a plain scaling."""
        self._history.append(f"backward() at {line}")
        self._sample = self._take_sample()

    def _take_sample(self) -> Tensor | None:
        grad: Any = self._first[0].grad if self._first else None
        readable = grad is not None and not grad.is_sparse and grad.is_contiguous()
        return grad.data.view(-1)[:_SAMPLE_SIZE].clone() if readable else None

    @no_compile.function
    def end_step(self) -> None:
        for state in self.states:
            state.end_step(self._by_hand)
        self.passes, self._synchronized, self._undone, self._by_hand = 0, False, False, True
        self._history.clear()
        self.steady.alone = False

    def start_over(self, drop_gradients: bool) -> None:
        self.steady = Steady()
        for param, state in zip(self.params, self.states, strict=True):
            state.spare = None  # an abandoned transfer may still write there
            if drop_gradients:
                param.grad, self.passes = None, 0
                state.reset()

    def due(self) -> bool:
        """Whether the pass that has just ended completes these gradients."""
        return self.passes >= self.options.passes and any(state.local for state in self.states)

    def patchy(self) -> bool:
        """Whether no parameter has been reached by as many passes as were announced."""
        return self.options.passes > 1 and all(state.passes < self.options.passes for state in self.states)

    def digest(self) -> int:
        """If all ranks have the same one, they have done the same to their reduced gradients."""
        return hash(tuple([(index, each.checksum) for index, each in self._records(True).items()]))

    def fresh(self) -> bool:
        """Whether no gradient contains the result of an earlier reduction that the ranks must compare."""
        return not self._records(True)

    def presence(self) -> bytes:
        grads = [param.grad for param in self.params]
        return bytes([_ABSENT if g is None else _DENSE + (g.is_sparse and g.sparse_dim()) for g in grads])

    def outline(self) -> int | None:
        """A digest of types, shapes and strides. If all ranks have it, `reduce` needs no call of its own."""
        group = self.options.process_set._group
        cast = cast_of(self.options.compression)
        if group and not (cast or self.compression(group) is Compression.none):
            return None
        # A timeline shows gradients in a row of their own, so there they move in a call of their own.
        if group and group.engine.pending.timeline:
            return None
        traits = [None if (grad := param.grad) is None else layouts.traits(grad) for param in self.params]
        if traits != self._outlined[0]:
            grads = [param.grad for param in self.params if param.grad is not None]
            digest = None
            if () not in traits and all(map(layouts.is_dense, grads)):
                reductions.check(self.options.op, grads)
                digest = zlib.crc32(repr([traits, self.options.op, cast]).encode())
            self._outlined = traits, digest
        return self._outlined[1]

    def synchronize(self, loss: float | None = None) -> float | None:
        """Make sure that all members hold the reduced gradients. Returns `loss`, reduced as they are."""
        group = self.options.process_set._group or refuse(self.options.process_set)
        self.refresh()
        pairs = zip(self.params, self.states, strict=True)
        held = [(grad, state) for param, state in pairs if (grad := param.grad) is not None]
        reduced = all([state.may_be_reduced(grad) for grad, state in held])
        grads, report = [grad for grad, _ in held], None
        if self.params and self.params[0].is_cuda:
            edits = hash(tuple(map(GradState.edits, self.states, [param.grad for param in self.params])))
            if reduced and loss is None and self.steady.skip_step(edits, grads):
                self.passes, self._sample, self._synchronized = 0, None, True
                return None
            report = self.steady.report(edits)
        checksum = grad_state.checksum(grads) if reduced else None
        suspect = any(each.in_step or each.share != 1 or each.edited_while_local() for each in self.states)
        note = checksum, self.presence(), suspect, loss, report
        notes = group.engine.run(group.call("optimizer step", self.name, note=note))
        checksums, presences, suspects, losses, reports = zip(*distinct(notes), strict=True)
        equal = None not in checksums and len(set(checksums)) == 1 and len(set(presences)) == 1
        if all(reports):
            self.steady.review(mapped(lambda note: note[4], notes), equal and len(notes) == group.size)
        if not equal:
            if any(suspects):
                self.steady.regular = False
                self.apply(decision := self.compare(group, in_backward=False))
                if decision.undo:  # that may have changed which gradients exist
                    return self.synchronize(loss)
            self.reduce(group, [note[1] for note in listed(notes)])
        else:
            for grad, state in held:
                if state.backups or state.record or not state.in_step:
                    state.mark_reduced(grad, state.share)
        self.passes, self._sample, self._synchronized = 0, None, True
        if None in losses:
            return loss
        return sum(sorted([note[3] for note in listed(notes)])) / (
            1 if self.options.op.name == "Sum" else group.size
        )

    def compare(self, group: Group, in_backward: bool) -> Decision:
        """Find out what the ranks have done to their gradients. Outside backward, all raise on an error."""
        records = {index: tuple(each) for index, each in self._records(in_backward).items()}
        edited, ratios = any(map(GradState.edited_while_local, self.states)), []
        if self._sample is not None and (now := self._take_sample()) is not None:
            ratios = (now / self._sample).real[self._sample.isfinite() & (self._sample != 0)].tolist()
        report = self.passes, self._passes_since, edited, ratios and [min(ratios), max(ratios)]
        note = ", ".join(self._history) or "no backward()", records, report
        notes = group.engine.run(group.call("gradient check", self.name, note=note))
        everyone = [
            RankReport({index: GradRecord(*each) for index, each in theirs.items()}, *rest)
            for _, theirs, rest in notes.values()
        ]
        decision = grad_check.decide(everyone, self._undone)
        if decision.error and not in_backward:
            lines = table({rank: note[:1] for rank, note in notes.items()}, group.engine.hosts)
            what, fix = decision.error
            raise MismatchError(f"{what}\nBefore the step at {user_line()}:\n{lines}\n{fix}")
        return decision

    def apply(self, decision: Decision) -> None:
        """Prepare the gradients for the next reduction."""
        if decision.warning:
            warnings.warn(decision.warning, stacklevel=5)
        for index, state in enumerate(self.states):
            if index in decision.restore:
                state.restore(decision.restore[index])
        self._undone |= decision.undo

    def _records(self, in_backward: bool) -> dict[int, GradRecord]:
        return {
            index: record
            for index, state in enumerate(self.states)
            if (state.in_step or state.share != 1) and (record := state.inspect(in_backward))
        }

    def reduce(
        self,
        group: Group,
        presences: Sequence[bytes],
        backup: bool = False,
        adding: bool = False,
        deliver: Deliver | None = None,
        agreed: bool = False,
    ) -> None:
        """Reduce every gradient that some member has. With `backup`, that can be undone.

        `deliver` has those that have travelled in buckets. `agreed` is for use inside a call's `perform`,
        where all members have shown the same `outline`.
        """
        kinds = presences[0] if len(set(presences)) == 1 else _combine(presences, len(self.params))
        present = [each for each in zip(self.params, self.states, kinds, strict=True) if each[2] != _ABSENT]
        for _, state, _ in present:
            if state.reduced:
                state.to_share()
        active, self._passes_since = len(presences), 0  # the other members have joined
        share = {"Average": group.size / active, "Sum": 1 / active}.get(self.options.op.name, 1.0)
        backups = [state.take_backups() if backup else None for _, state, _ in present]
        states = [state for _, state, kind in present if kind == _DENSE]
        grads = _dense_gradients([param for param, _, kind in present if kind == _DENSE])
        ready = deliver(dict(zip(states, grads, strict=True))) if deliver else ()
        rest = [grad for state, grad in zip(states, grads, strict=True) if state not in ready]
        owners = [param for param, state, kind in present if kind == _DENSE and state not in ready]
        self.reduce_dense(group, rest, self.options.op, owners, agreed)
        for (param, state, kind), own in zip(present, backups, strict=True):
            if kind != _DENSE:
                param.grad = self._reduce_sparse(group, param, kind - _DENSE)
            grad: Any = param.grad
            state.mark_reduced(grad, share, own, adding)
        if self.feedback:
            self.feedback.keep([param for param, _, _ in present])

    def compression(self, group: Group) -> Any:
        """int8 leaves alone what stays on one host."""
        return (
            Compression.none if self.feedback and not int8.crosses_hosts(group) else self.options.compression
        )

    def reduce_dense(
        self, group: Group, tensors: list[Tensor], op: Op, params: Sequence[Tensor] = (), agreed: bool = False
    ) -> None:
        """In place, through the compressor. int8 needs the `params` whose gradients they are."""
        compression = self.compression(group)
        if self.feedback and compression is Compression.int8:
            for batch, owners in zip(_batches(tensors), _batches(list(params)), strict=True):
                group.engine.run(self.feedback.allreduce(group, "gradients", owners, batch, batch, op))
            return
        if cast_of(compression):
            op = op._replace(rounded=True)

        def allreduce(batch: Sequence[Tensor]) -> None:
            if agreed:
                with profile.allreduce_event([*batch]):
                    reductions.allreduce(group, op, batch, batch)
            else:
                group.engine.run(collectives.allreduce(group, "gradients", batch, batch, op))

        for batch in _batches(tensors):
            if compression is Compression.none:
                allreduce(batch)
                continue
            with torch.no_grad():
                packed, contexts = zip(*[compression.compress(each.detach()) for each in batch], strict=True)
                allreduce(packed)
                for tensor, result, context in zip(batch, packed, contexts, strict=True):
                    tensor.data.copy_(compression.decompress(result, context))

    def _reduce_sparse(self, group: Group, param: Tensor, dimensions: int) -> Tensor:
        grad, op = param.grad, self.options.op
        if grad is None:
            indices = param.new_empty((dimensions, 0), dtype=torch.int64)
            values = param.new_empty((0, *param.shape[dimensions:]))
            grad = torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=False)
        if self.options.sparse_as_dense or op.name not in ("Average", "Sum"):
            self.reduce_dense(group, [dense := grad.detach().to_dense()], op, [param])
            return dense.to_sparse(dimensions)
        call = collectives.sparse_allreduce(group, "gradients", grad.detach(), op)
        return group.engine.run(call).coalesce()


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
