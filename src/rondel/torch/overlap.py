"""Starts to reduce gradients while the backward pass still runs, where they cross a network or are on a GPU.

As gradients appear they are gathered into buckets, and each full bucket is offered as an optional allreduce
whose result is kept apart, so it changes nothing by itself. The call that ends the pass (backward_hook.py)
tells which buckets all members offered in these very passes, and have not written to since. Their results go
into the gradients. All else is reduced then. On NCCL, nccl_buckets.py takes this file's place where it can.
"""

import itertools
import os
import zlib
from collections.abc import Container
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from rondel.agreement.events import MOST_TENSORS
from rondel.agreement.notes import Notes, distinct, mapped
from rondel.compat import autograd
from rondel.compat.serialization import copy_all
from rondel.runtime import collectives, int8, layouts
from rondel.runtime.call import Call
from rondel.runtime.group import Group
from rondel.torch.compression import Compression, cast_of
from rondel.torch.grad_state import GradState
from rondel.torch.gradients import Deliver, Gradients
from rondel.transport import streams
from rondel.transport.pair import Pair

if TYPE_CHECKING:
    from rondel.transport.swaps import Swap

# Each bucket costs an agreement. So the first is small, to start the network early, and each later one is as
# large as those before it, which keep the network busy while it fills, up to a share of the whole.
_LEAST_BYTES = 512 << 10
_USUAL_BYTES = 8 << 20
_BUCKETS = 12

Claim = tuple[int, list[Any]]  # the number of a rank's pass, and the names of its buckets that are intact
_pass_numbers = itertools.count()


@dataclass(eq=False)
class _Bucket:
    size: int = 0  # in bytes
    indices: list[int] = field(default_factory=list)
    held: list[tuple[Tensor, GradState, Tensor, int]] = field(default_factory=list)  # with grad and version
    spares: list[Tensor] = field(default_factory=list)
    name: str = ""
    swap: "Swap | int8.Swap | None" = None  # between two ranks, the call only starts this

    def intact(self) -> bool:
        return all([p.grad is grad and autograd.version(grad) == was for p, _, grad, was in self.held])


class Buckets:
    """One optimizer's buckets in one backward pass."""

    def __init__(self, gradients: Gradients, group: Group, total_bytes: int) -> None:
        self._gradients, self._group = gradients, group
        self._cast = cast_of(gradients.options.compression)
        self._op = gradients.options.op._replace(rounded=bool(self._cast))
        self._sent, self._most = 0, max(_USUAL_BYTES, total_bytes // _BUCKETS)
        self._number = next(_pass_numbers)
        self._indices = {state: index for index, state in enumerate(gradients.states)}  # not yet in a bucket
        self._filling: dict[object, _Bucket] = {}  # by device, stream and type
        self._offered: dict[_Bucket, Call] = {}

    def add(self, param: Tensor, state: GradState) -> None:
        """`param` has just got its gradient."""
        if self._offered:
            os.sched_yield()  # to Gloo's socket thread, which does not take a core by itself
        if (index := self._indices.pop(state, None)) is None:
            return
        if (grad := param.grad) is None or grad.is_sparse or grad.requires_grad:
            return
        # Another hook might write through `.data`, and another optimizer would use the same spare.
        optimizers = sum([each() is not None for each in state.listeners])
        if len(autograd.post_accumulate_hooks(param)) > 1 or optimizers > 1:
            return
        key = streams.queue(grad), grad.dtype
        bucket = self._filling.get(key) or self._filling.setdefault(key, _Bucket())
        bucket.indices.append(index)
        bucket.held.append((param, state, grad, autograd.version(grad)))
        bucket.size += grad.nbytes
        if bucket.size >= min(max(_LEAST_BYTES, self._sent), self._most) or len(bucket.held) >= MOST_TENSORS:
            self._offer(self._filling.pop(key))

    def _offer(self, bucket: _Bucket) -> None:
        group, sources = self._group, [grad for _, _, grad, _ in bucket.held]
        spares = bucket.spares = [_spare(state, grad, self._cast) for _, state, grad, _ in bucket.held]
        if self._cast:
            copy_all(spares, sources)
            sources = spares
        bucket.name = f"gradients {self._gradients.name} {zlib.crc32(repr(bucket.indices).encode()):08x}"
        params, swappable = [param for param, _, _, _ in bucket.held], group.size == 2 and sources[0].is_cpu
        feedback = self._gradients.feedback
        if feedback and not int8.crosses_hosts(group):
            feedback = None
        if feedback:
            call = feedback.allreduce(group, bucket.name, params, sources, spares, self._op)
        else:
            call = collectives.allreduce(group, bucket.name, sources, spares, self._op)
        move = call.perform

        def perform(notes: Notes) -> Notes:
            if swappable and len(notes) == 2 and layouts.alike([note[:-1] for note in distinct(notes)]):
                pair = group.transport(sources[0].device)
                if isinstance(pair, Pair) and feedback:
                    bucket.swap = int8.Swap(feedback, pair, group.index, params, sources)
                elif isinstance(pair, Pair):
                    bucket.swap = pair.start_sum(sources)
            if not bucket.swap:
                move(notes)
            return mapped(lambda note: note[-1], notes)

        # The note lists each tensor's layout. The pass's number goes last, where no index reaches.
        call.note = [*(call.note or [()] * len(sources)), self._number]
        call.perform, call.optional = perform, True
        self._offered[bucket] = group.engine.submit(call)
        self._sent += bucket.size

    def claim(self) -> Claim:
        """What the other members need to know."""
        if self._offered and self._group.size == 2:  # the last can travel while the others are summed
            for key in [key for key, bucket in self._filling.items() if bucket.held[0][2].is_cpu]:
                self._offer(self._filling.pop(key))
        return self._number, [bucket.name for bucket in self._offered if bucket.intact()]

    def agreed(self, claims: Notes) -> Deliver:
        """The reduced gradients that can be used. All members get the same ones.

        Each posted its buckets before its claim, so those that all have claimed have been performed by now.
        """
        numbers = mapped(lambda claim: claim and claim[0], claims)
        usable = [
            bucket
            for bucket, call in self._offered.items()
            if all(claim and bucket.name in claim[1] for claim in distinct(claims)) and call.result == numbers
        ]
        return partial(self._deliver, usable)

    def _deliver(self, usable: list[_Bucket], grads: dict[GradState, Tensor]) -> set[GradState]:
        if not all(bucket.intact() for bucket in self._offered):  # gradients that shared memory were parted
            self.wait()
        for bucket in usable:
            states = [state for _, state, _, _ in bucket.held]
            if bucket.swap:
                sent = bucket.spares if self._cast else [grads[state] for state in states]
                bucket.swap.finish(sent, sent, self._op.reduction(2))
            if self._cast or not bucket.swap:
                copy_results(dict(zip(states, bucket.spares, strict=True)), grads)
        return {state for bucket in usable for _, state, _, _ in bucket.held}

    def wait(self) -> None:
        """For the transfers that have started."""
        for bucket in self._offered:
            if bucket.swap:
                bucket.swap.wait()

    def close(self) -> None:
        """Withdraw the offers that nobody has taken up."""
        unmet = [call for call in self._offered.values() if not call.done]
        for call in unmet:
            self._group.engine.cancel(call)
        for call in unmet:
            self._group.engine.wait(call)
        for bucket in self._offered:
            if bucket.swap:
                bucket.swap.close()
        self._offered.clear()  # the calls refer back, so the gradients would live until a garbage collection


def start(gradients: Gradients) -> Buckets | None:
    """The buckets for a pass that has just begun, if they can save time."""
    options, group = gradients.options, gradients.options.process_set._group
    if not group or group.size == 1 or not gradients.params or gradients.passes < options.passes:
        return None
    if not gradients.params[0].is_cuda and group.routes.share_memory(group.members):
        return None
    trained = [param for param in gradients.params if param.requires_grad and not is_lazy(param)]
    total = sum([param.nbytes for param in trained])
    # Other compressors may keep state, so they must see each gradient just once.
    known = options.compression is Compression.none or cast_of(options.compression) or gradients.feedback
    return Buckets(gradients, group, total) if known and total >= 2 * _LEAST_BYTES else None


def copy_results(results: dict[GradState, Tensor], grads: dict[GradState, Tensor]) -> Container[GradState]:
    if states := [state for state in results if state in grads]:
        copy_all([grads[state].data for state in states], [results[state] for state in states])
    return results


def _spare(state: GradState, grad: Tensor, cast: torch.dtype | None) -> Tensor:
    """Kept from step to step, since fresh memory costs more than the copy into it."""
    dtype = cast if cast and grad.is_floating_point() else grad.dtype
    spare = state.spare
    if spare is None or (spare.dtype, spare.device, spare.shape) != (dtype, grad.device, grad.shape):
        spare = state.spare = torch.empty_like(grad, dtype=dtype)
    return spare
