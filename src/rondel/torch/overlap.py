"""Starts to reduce gradients while the backward pass still runs, where they cross a network or are on a GPU.

These reductions are guesses, and change nothing by themselves. As gradients appear they are gathered into
buckets, and each full bucket is offered as an allreduce into spare tensors. The agreement at the end of the
pass (early.py) then tells which buckets all members offered in these very passes, and have not written to
since. Those results take the gradients' place. All else, the last bucket too, is reduced as if there had been
no guess.
"""

import itertools
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rondel.agreement.events import MOST_TENSORS
from rondel.agreement.notes import Notes
from rondel.runtime import collectives
from rondel.runtime.call import Call
from rondel.runtime.group import Group
from rondel.torch.compression import Compression
from rondel.torch.grad_state import Watch
from rondel.torch.gradients import Gradients
from rondel.transport import streams

_BUCKETS = 12  # each costs a round of control messages, and the last cannot overlap
_LEAST_BYTES = 1 << 20
# Other compressors may keep state, so they must see each gradient just once.
_SENT_AS = {Compression.none: None, Compression.fp16: torch.float16, Compression.bf16: torch.bfloat16}

Claim = tuple[int, list[str]]  # the number of a rank's pass, and the names of its buckets that are intact
_numbers = itertools.count()


@dataclass(eq=False)
class _Bucket:
    gradients: Gradients
    group: Group
    room: int
    indices: list[int] = field(default_factory=list)
    held: list[tuple[Tensor, Watch, Tensor, int]] = field(default_factory=list)  # and gradient, its version
    call: Call | None = None
    name: str = ""

    def intact(self) -> bool:
        return all([p.grad is grad and grad._version == version for p, _, grad, version in self.held])


class Pass:
    """The guesses of one backward pass."""

    def __init__(self, optimizers: Iterable[Gradients]) -> None:
        self._number = next(_numbers)
        self._places: dict[int, tuple[Gradients, int, Watch]] = {}
        self._filling: dict[tuple[Gradients, object], _Bucket] = {}
        self._offered: list[_Bucket] = []
        self._rooms: dict[Gradients, int] = {}
        optimizers = list(optimizers)
        if worthwhile := [gradients for gradients in optimizers if _worthwhile(gradients)]:
            holders = Counter([id(param) for gradients in optimizers for param in gradients.params])
            for gradients in worthwhile:
                trained = [
                    (i, p) for i, p in enumerate(gradients.params) if p.requires_grad and holders[id(p)] == 1
                ]
                self._places |= {id(p): (gradients, i, gradients.watches[i]) for i, p in trained}
                total = sum([_bytes(p) for _, p in trained])
                self._rooms[gradients] = max(8 * _LEAST_BYTES, total // _BUCKETS)

    def add(self, param: Tensor) -> None:
        """`param` has just got its gradient."""
        if not (place := self._places.pop(id(param), None)):
            return
        gradients, index, watch = place
        grad, group = param.grad, gradients.options.process_set._group
        if not group or grad is None or watch.passes < gradients.options.passes:
            return
        # Another hook might write through `.data`, which leaves no trace.
        if grad.is_sparse or grad.requires_grad or len(param._post_accumulate_grad_hooks) > 1:
            return
        key = gradients, streams.queue(grad)
        if not (bucket := self._filling.get(key)):
            room = self._rooms[gradients] if self._offered else _LEAST_BYTES  # the network starts early
            bucket = self._filling[key] = _Bucket(gradients, group, room)
        bucket.indices.append(index)
        bucket.held.append((param, watch, grad, grad._version))
        bucket.room -= grad.nbytes
        if bucket.room <= 0 or len(bucket.held) >= MOST_TENSORS:
            self._offer(self._filling.pop(key))

    def _offer(self, bucket: _Bucket) -> None:
        options, grads = bucket.gradients.options, [grad for _, _, grad, _ in bucket.held]
        spares = [_spare(watch, grad, options.compression) for _, watch, grad, _ in bucket.held]
        if options.compression is not Compression.none:
            torch._foreach_copy_(spares, grads)
            grads = spares
        bucket.name = f"gradients {bucket.gradients.name} {zlib.crc32(repr(bucket.indices).encode()):08x}"
        call = collectives.allreduce(bucket.group, bucket.name, grads, spares, options.op)
        move = call.perform

        def perform(notes: Notes) -> dict[int, int]:
            move(notes)
            return {rank: note[-1] for rank, note in notes.items()}

        # The pass's number rides behind the layouts, which are read by index.
        call.note = [*(call.note or [()] * len(grads)), self._number]
        call.perform, call.optional = perform, True
        bucket.call = bucket.group.engine.submit(call)
        self._offered.append(bucket)

    def claim(self, group: Group) -> Claim:
        """What the other members need to know."""
        return self._number, [each.name for each in self._offered if each.group is group and each.intact()]

    def agreed(self, gradients: Gradients, claims: dict[int, Claim]) -> set[Watch]:
        """The watches whose spare holds the reduced gradient. All members get the same answer.

        Each posted its buckets before its claim, so those that all have claimed are finished by now.
        """
        numbers = {rank: number for rank, (number, _) in claims.items()}
        names = set.intersection(*[set(names) for _, names in claims.values()])
        return {
            watch
            for bucket in self._offered
            if bucket.gradients is gradients and bucket.name in names
            if bucket.call and bucket.call.result == numbers
            for _, watch, _, _ in bucket.held
        }

    def close(self) -> None:
        """Withdraw the offers that nobody has taken up."""
        offered, self._offered = self._offered, []
        unmet = [(each.group.engine, each.call) for each in offered if each.call and not each.call.done]
        for engine, call in unmet:
            engine.cancel(call)
        for engine, call in unmet:
            engine.wait(call)


def _bytes(param: Tensor) -> int:
    return 0 if torch.nn.parameter.is_lazy(param) else param.numel() * param.itemsize


def _worthwhile(gradients: Gradients) -> bool:
    options = gradients.options
    if not (group := options.process_set._group) or group.size == 1 or not gradients.params:
        return False
    if not any(options.compression is known for known in _SENT_AS):
        return False
    if not gradients.params[0].is_cuda and group.routes.share_memory(group.members):
        return False
    return sum(map(_bytes, gradients.params)) >= _LEAST_BYTES


def _spare(watch: Watch, grad: Tensor, compression: Any) -> Tensor:
    """Kept from step to step, since fresh memory costs more than the copy into it."""
    dtype = (_SENT_AS[compression] if grad.is_floating_point() else None) or grad.dtype
    spare = watch.spare
    if spare is None or (spare.dtype, spare.device, spare.shape) != (dtype, grad.device, grad.shape):
        spare = watch.spare = torch.empty_like(grad, dtype=dtype)
    return spare
