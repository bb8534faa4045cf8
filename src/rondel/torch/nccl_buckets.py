"""Reduces gradients on NCCL while the backward pass runs, in flat buckets whose order all ranks know.

An agreement at the pass's first gradient opens it (backward_hook.py). From then on each member owes NCCL
every bucket, in order, and sends it once its gradients are there; at the end of the pass zeros stand in for
the rest. Buckets are copies, so they change nothing unless their results are used.
"""

import zlib
from collections import deque
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from rondel.agreement.notes import Notes, distinct
from rondel.compat import autograd
from rondel.compat.serialization import copy_all
from rondel.runtime import direct, layouts
from rondel.runtime.group import Group
from rondel.runtime.reductions import Op
from rondel.torch.compression import Compression, cast_of
from rondel.torch.grad_state import GradState
from rondel.torch.gradients import Deliver, Gradients
from rondel.torch.overlap import Claim, copy_results
from rondel.torch.steady import Summaries

# As in DDP: a small bucket starts the network early.
_FIRST_BYTES = 1 << 20
_MOST_BYTES = 25 << 20
_ALIGNMENT = 8  # elements, so that each gradient's place suits vectorised copies

# Optimizers share a group's communicator, so their passes send in the order in which they were opened.
_owed: "WeakKeyDictionary[Group, deque[Buckets]]" = WeakKeyDictionary()


class Opening(NamedTuple):
    """A rank's note at the start of a pass."""

    name: str  # these three must be alike
    shapes: int
    skipped: int
    willing: bool  # to skip the step's other agreements
    order: list[int] | None  # in which its parameters get their gradients, if that is news
    summaries: Summaries


class _Bucket:
    """Some gradients' places, and a flag for each that stays 0 if no rank has that gradient."""

    def __init__(self, indices: list[int], params: list[Tensor], dtype: torch.dtype) -> None:
        self.indices, likes = indices, [params[index] for index in indices]
        sizes = [-(-like.numel() // _ALIGNMENT) * _ALIGNMENT for like in likes]
        flat = torch.zeros(sum(sizes) + len(sizes), dtype=dtype, device=likes[0].device)
        *parts, self.flags = flat.split_with_sizes([*sizes, len(sizes)])
        self.places = [part.as_strided(p.shape, p.stride()) for part, p in zip(parts, likes, strict=True)]
        self.flat = torch.view_as_real(flat) if flat.is_complex() else flat


class Plan:
    """One optimizer's buckets. All members change it in the same agreements, and in the same way."""

    def __init__(self, gradients: Gradients) -> None:
        self.gradients, self.buckets = gradients, list[_Bucket]()
        compression = gradients.options.compression
        self.possible = compression is Compression.none or bool(cast_of(compression))  # if NCCL is the route
        self.passes = 0
        self.repeated: set[int] = set()  # parameters that have had several gradients in one pass
        self._arrivals: dict[int, None] = {}  # of the parameters that have had dense gradients here
        self._traits: list[Any] = []
        self._shapes = 0
        self._planned: tuple[int, set[int]] = 0, set()  # the shapes and the parameters of the buckets

    def arrived(self, index: int) -> None:
        self._arrivals[index] = None

    def opening(self) -> Opening | None:
        """None if the pass cannot use buckets."""
        gradients, steady = self.gradients, self.gradients.steady
        if not self.possible or gradients.passes < gradients.options.passes:
            return None
        traits = [*map(_traits, gradients.params)]
        if traits != self._traits:
            self._traits, self._shapes = traits, _digest(traits, gradients)
            self._arrivals = {i: None for i in self._arrivals if i < len(traits) and traits[i]}
        if not self._shapes:
            return None
        shapes, planned = self._planned
        order = None if shapes == self._shapes and self._arrivals.keys() <= planned else [*self._arrivals]
        return Opening(
            gradients.name, self._shapes, steady.skipped, steady.willing(), order, steady.summaries()
        )

    def open(self, group: Group, openings: Collection[Opening], alike: bool) -> "Buckets | None":
        """`alike` tells that the members' passes stand at the same place in the loop."""
        gradients = self.gradients
        if len({each[:3] for each in openings}) > 1:
            return None
        gradients.steady.compare([each.summaries for each in openings])
        if not (queue := direct.connect(group, next(filter(None, self._traits))[0])):
            self.possible = False
            return None
        if orders := sorted([each.order for each in openings if each.order is not None]):
            kept = [index for each in self.buckets for index in each.indices]
            self._arrange([i for order in [*orders, kept] for i in order if i < len(self._traits)])
        self.passes += 1
        complete = len(self._planned[1]) == len(self._traits) - self._traits.count(None)
        willing = gradients.steady.regular and all(each.willing for each in openings)
        return Buckets(self, group, queue, trusted=alike and complete and willing)

    def _arrange(self, order: list[int]) -> None:
        params, cast = self.gradients.params, cast_of(self.gradients.options.compression)
        order = [index for index in dict.fromkeys(order) if self._traits[index]]
        runs: list[tuple[list[int], torch.dtype]] = []
        filling: dict[torch.dtype, tuple[list[int], int]] = {}  # with the room that is left
        for index in order:
            param = params[index]
            if param.dtype not in filling:
                filling[param.dtype] = [], _MOST_BYTES if runs else _FIRST_BYTES
                runs.append(
                    (filling[param.dtype][0], cast if cast and param.is_floating_point() else param.dtype)
                )
            indices, room = filling.pop(param.dtype)
            indices.append(index)
            if room > param.nbytes:
                filling[param.dtype] = indices, room - param.nbytes
        turns = {index: turn for turn, index in enumerate(order)}
        self.buckets.clear()  # first, so that the new ones can have their memory
        runs.sort(key=lambda run: turns[run[0][-1]])
        self.buckets += [_Bucket(indices, params, dtype) for indices, dtype in runs]
        self._planned = self._shapes, set(order)


def forget_passes() -> None:
    """They belong to a job that has ended."""
    _owed.clear()


def _traits(param: Tensor) -> tuple[Any, ...] | None:
    trained = param.requires_grad and not is_lazy(param)
    return (param.device, param.dtype, param.shape, param.stride()) if trained else None


def _digest(traits: list[Any], gradients: Gradients) -> int:
    """0 unless the parameters are plain, dense tensors on one GPU."""
    trained = [param for param, each in zip(gradients.params, traits, strict=True) if each]
    plain = all(type(param.data) is Tensor and layouts.is_dense(param) for param in trained)
    if not plain or len({param.device for param in trained}) != 1:
        return 0
    options = gradients.options.op, cast_of(gradients.options.compression)
    return 1 + zlib.crc32(repr([options, [each and each[1:] for each in traits]]).encode())


class Buckets:
    """One optimizer's buckets in one backward pass."""

    def __init__(self, plan: Plan, group: Group, queue: direct.Direct, trusted: bool) -> None:
        self._plan, self._gradients, self._queue, self._trusted = plan, plan.gradients, queue, trusted
        self._params, self._states = plan.gradients.params, plan.gradients.states
        self._buckets, self._number = [*plan.buckets], plan.passes
        self._indices = {state: index for index, state in enumerate(self._states)}
        self._lacking = [set(bucket.indices) for bucket in self._buckets]  # the gradients that each awaits
        self._awaited = {index: lacking for lacking in self._lacking for index in lacking}
        self._seen: set[int] = set()
        self._streams: set[Any] = set()  # on which gradients have been made
        self._sent: list[list[tuple[Tensor, int] | None]] = []  # each bucket's gradients, with their versions
        self._works: list[Any] = []
        self._turns = _owed.setdefault(group, deque())
        self._turns.append(self)

    def add(self, param: Tensor, state: GradState) -> None:
        """`param` has just got its gradient."""
        if (index := self._indices.get(state)) is None or not _is_plain(param.grad):
            return
        if index in self._seen:
            self._plan.repeated.add(index)
        self._seen.add(index)
        self._plan.arrived(index)
        self._streams.add(torch.accelerator.current_stream(param.get_device()))
        # Another hook might write through `.data`.
        early = index not in self._plan.repeated and len(autograd.post_accumulate_hooks(param)) == 1
        if early and (lacking := self._awaited.get(index)):
            lacking.discard(index)
            while self._owes() and self._turns[0] is self and not self._lacking[len(self._sent)]:
                self._send()

    def _owes(self) -> bool:
        return len(self._sent) < len(self._buckets)

    @torch.no_grad()
    def _send(self) -> None:
        bucket, op = self._buckets[len(self._sent)], self._gradients.options.op
        grads: list[Any] = [self._params[index].grad for index in bucket.indices]
        held = [(grad, autograd.version(grad)) if _is_plain(grad) else None for grad in grads]
        current = torch.accelerator.current_stream(bucket.flat.get_device())
        for stream in self._streams - {current}:
            current.wait_stream(stream)
        if all(held):
            bucket.flags.fill_(1)
        else:
            bucket.flat.zero_()
            bucket.flags.copy_(torch.tensor([*map(bool, held)], device="cpu"), non_blocking=True)
        if present := [at for at, each in enumerate(held) if each]:
            copy_all([bucket.places[at] for at in present], [grads[at] for at in present])
        if op.prescale != 1:
            bucket.flat.mul_(op.prescale)
        self._sent.append(held)
        self._works.append(self._queue.allreduce(bucket.flat, Op(op.name), "gradients"))

    def wait(self) -> None:
        """Send what is owed, and have the current stream wait for the results."""
        while self in self._turns:
            first = self._turns.popleft()
            while first._owes():
                first._send()
        works, self._works = self._works, []
        for work, bucket in zip(works, self._buckets, strict=False):
            work.wait()
            if (factor := self._gradients.options.op.postscale) != 1:
                bucket.flat.mul_(factor)

    close = wait

    def _is_intact(self, index: int, held: tuple[Tensor, int] | None) -> bool:
        grad, state = self._params[index].grad, self._states[index]
        if held is None or grad is None:
            return held is grad
        # A sum that this pass has not added to has yet to be scaled back.
        return (
            grad is held[0] and autograd.version(grad) == held[1] and not (state.reduced and state.share != 1)
        )

    def claim(self) -> Claim:
        """What the other members need to know."""
        self.close()
        pairs = enumerate(zip(self._buckets, self._sent, strict=True))
        return self._number, [
            at for at, (each, held) in pairs if all(map(self._is_intact, each.indices, held))
        ]

    def agreed(self, claims: Notes) -> Deliver | None:
        """The reduced gradients that can be used. All members get the same ones."""
        everyones = distinct(claims)
        if not all(claim and claim[0] == self._number for claim in everyones):
            return None
        return self._results(
            [at for at in range(len(self._buckets)) if all(at in each[1] for each in everyones)]
        )

    def _results(self, chosen: Collection[int]) -> Deliver:
        pairs = [zip(self._buckets[at].indices, self._buckets[at].places, strict=True) for at in chosen]
        return partial(copy_results, {self._states[i]: place for each in pairs for i, place in each})

    def alone(self) -> tuple[bytes, Deliver] | None:
        """Which gradients exist on any rank, and their results, if this rank can tell without asking."""
        if not self._trusted:
            return None
        intact, presence = self.claim()[1], bytearray(self._gradients.presence())
        others = (kind for index, kind in enumerate(presence) if index not in self._awaited)
        if len(intact) < len(self._buckets) or any(others):
            return None
        for bucket, held in zip(self._buckets, self._sent, strict=True):
            if not all(held):  # only a rank that lacks a gradient waits for the GPU
                for index, flag in zip(bucket.indices, bucket.flags.tolist(), strict=True):
                    presence[index] |= bool(flag)
        return bytes(presence), self._results(intact)


def _is_plain(grad: Tensor | None) -> bool:
    return grad is not None and not grad.is_sparse and not grad.requires_grad
