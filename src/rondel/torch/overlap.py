"""Starts to reduce gradients while the backward pass still runs, where they cross a network or are on a GPU.

As gradients appear they are gathered into buckets, and each full bucket is offered as an optional allreduce
into spare tensors, so it changes nothing by itself. The call at the end of the pass (backward_hook.py) tells
which buckets all members offered in these very passes, and have not written to since. Those results are
copied into the gradients. All else, the last bucket too, is reduced then.
"""

import itertools
import zlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from rondel.agreement.events import MOST_TENSORS
from rondel.agreement.notes import Notes, distinct, mapped
from rondel.compat import autograd
from rondel.compat.serialization import copy_all
from rondel.runtime import collectives, int8
from rondel.runtime.call import Call
from rondel.runtime.group import Group
from rondel.torch.compression import Compression
from rondel.torch.grad_state import GradState
from rondel.torch.gradients import Gradients
from rondel.transport import streams

_BUCKETS = 12  # each costs a round of control messages, and the last cannot overlap
_LEAST_BYTES = 1 << 20
# Other compressors may keep state, so they must see each gradient just once.
CASTS = {Compression.none: None, Compression.fp16: torch.float16, Compression.bf16: torch.bfloat16}
_SENT_AS = {**CASTS, Compression.int8: None}  # its state changes only once a result is used

Claim = tuple[int, list[Any]]  # the number of a rank's pass, and the names of its buckets that are intact
_pass_numbers = itertools.count()


@dataclass(eq=False)
class _Bucket:
    room: int
    indices: list[int] = field(default_factory=list)
    held: list[tuple[Tensor, GradState, Tensor, int]] = field(default_factory=list)  # with grad and version
    name: str = ""

    def intact(self) -> bool:
        return all([p.grad is grad and autograd.version(grad) == was for p, _, grad, was in self.held])


class Buckets:
    """One optimizer's buckets in one backward pass."""

    def __init__(self, gradients: Gradients, group: Group, total_bytes: int) -> None:
        self._gradients, self._group = gradients, group
        self._room = max(8 * _LEAST_BYTES, total_bytes // _BUCKETS)
        self._number = next(_pass_numbers)
        self._indices = {state: index for index, state in enumerate(gradients.states)}  # not yet in a bucket
        self._filling: dict[object, _Bucket] = {}  # by device and stream
        self._offered: dict[_Bucket, Call] = {}

    def add(self, param: Tensor, state: GradState) -> None:
        """`param` has just got its gradient."""
        if (index := self._indices.pop(state, None)) is None:
            return
        if (grad := param.grad) is None or grad.is_sparse or grad.requires_grad:
            return
        # Another hook might write through `.data`, and another optimizer would use the same spare.
        optimizers = sum([each() is not None for each in state.listeners])
        if len(autograd.post_accumulate_hooks(param)) > 1 or optimizers > 1:
            return
        key = streams.queue(grad)
        if not (bucket := self._filling.get(key)):
            room = self._room if self._offered else _LEAST_BYTES  # the network starts early
            bucket = self._filling[key] = _Bucket(room)
        bucket.indices.append(index)
        bucket.held.append((param, state, grad, autograd.version(grad)))
        bucket.room -= grad.nbytes
        if bucket.room <= 0 or len(bucket.held) >= MOST_TENSORS:
            self._offer(self._filling.pop(key))

    def _offer(self, bucket: _Bucket) -> None:
        options, grads = self._gradients.options, [grad for _, _, grad, _ in bucket.held]
        spares = [_spare(state, grad, options.compression) for _, state, grad, _ in bucket.held]
        if _SENT_AS[options.compression]:
            copy_all(spares, grads)
            grads = spares
        bucket.name = f"gradients {self._gradients.name} {zlib.crc32(repr(bucket.indices).encode()):08x}"
        if (feedback := self._gradients.feedback) and int8.crosses_hosts(self._group):
            params = [param for param, _, _, _ in bucket.held]
            call = feedback.allreduce(self._group, bucket.name, params, grads, spares, options.op)
        else:
            call = collectives.allreduce(self._group, bucket.name, grads, spares, options.op)
        move = call.perform

        def perform(notes: Notes) -> Notes:
            move(notes)
            return mapped(lambda note: note[-1], notes)

        # The note lists each tensor's layout. The pass's number goes last, where no index reaches.
        call.note = [*(call.note or [()] * len(grads)), self._number]
        call.perform, call.optional = perform, True
        self._offered[bucket] = self._group.engine.submit(call)

    def claim(self) -> Claim:
        """What the other members need to know."""
        return self._number, [bucket.name for bucket in self._offered if bucket.intact()]

    def agreed(self, claims: Notes) -> dict[GradState, Tensor]:
        """The reduced gradients that can be used. All members get the same ones.

        Each posted its buckets before its claim, so those that all have claimed are finished by now.
        """
        numbers = mapped(lambda claim: claim and claim[0], claims)
        return {
            state: state.spare
            for bucket, call in self._offered.items()
            if all(claim and bucket.name in claim[1] for claim in distinct(claims)) and call.result == numbers
            for _, state, _, _ in bucket.held
        }

    def close(self) -> None:
        """Withdraw the offers that nobody has taken up."""
        unmet = [call for call in self._offered.values() if not call.done]
        for call in unmet:
            self._group.engine.cancel(call)
        for call in unmet:
            self._group.engine.wait(call)


def start(gradients: Gradients) -> Buckets | None:
    """The buckets for a pass that has just begun, if they can save time."""
    options, group = gradients.options, gradients.options.process_set._group
    if not group or group.size == 1 or not gradients.params or gradients.passes < options.passes:
        return None
    if not gradients.params[0].is_cuda and group.routes.share_memory(group.members):
        return None
    trained = [param for param in gradients.params if param.requires_grad and not is_lazy(param)]
    total = sum([param.numel() * param.itemsize for param in trained])
    stateless = any(options.compression is known for known in _SENT_AS)
    return Buckets(gradients, group, total) if stateless and total >= _LEAST_BYTES else None


def _spare(state: GradState, grad: Tensor, compression: Any) -> Tensor:
    """Kept from step to step, since fresh memory costs more than the copy into it."""
    dtype = (_SENT_AS[compression] if grad.is_floating_point() else None) or grad.dtype
    spare = state.spare
    if spare is None or (spare.dtype, spare.device, spare.shape) != (dtype, grad.device, grad.shape):
        spare = state.spare = torch.empty_like(grad, dtype=dtype)
    return spare
