"""Gives torch's collectives on CUDA tensors to torch's own NCCL group, and announces each alongside.

A method returns None for what NCCL cannot do, and the call is then agreed first, like one on the CPU. That
choice may depend only on what the ranks must agree on anyway, and so not on a tensor's layout.
"""

import operator
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from rondel.agreement import reports
from rondel.backend import calls
from rondel.backend.work import FINISHED, Batch, timed_out
from rondel.compat import nccl
from rondel.runtime import direct, layouts
from rondel.runtime.call import Call
from rondel.runtime.engine import Engine
from rondel.runtime.group import Group
from rondel.transport import polling

Tensors = Sequence[Tensor]

_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_TYPES = _FLOATS | {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}
_FOR_ANY_TYPE = {dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MIN, dist.ReduceOp.MAX}
_FOR_FLOATS = _FOR_ANY_TYPE | {dist.ReduceOp.AVG, dist.ReduceOp.PREMUL_SUM}


class Enqueued(dist.Work):
    """NCCL's Work, which also raises what rondel has found out since. `future` replaces NCCL's own."""

    def __init__(self, engine: Engine, call: Call, work: Any, outputs: Tensors, future: Any) -> None:
        super().__init__()
        self._engine, self._key, self._kind, self._work = engine, call.key, call.spec[0], work
        self._outputs, self._future = outputs, future

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Holds back only the current stream. With a `timeout` it blocks, as on NCCL."""
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()

            def over() -> bool:
                return self._work.is_completed() or time.monotonic() > deadline

            polling.until(over, lambda _: self._engine.check_gpu())
        self._engine.check_gpu()
        if timeout and not self._work.is_completed():
            raise timed_out(reports.title(self._key, self._kind), timeout)
        return bool(self._work.wait())

    def is_completed(self) -> bool:
        return bool(self._engine.failure or self._work.is_completed())

    def is_success(self) -> bool:
        return not self._engine.failure

    def exception(self) -> BaseException | None:
        return self._engine.failure

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self._outputs)

    def get_future(self) -> Future[Any]:
        if self._future or self._kind == "allreduce":
            return self._future or self._work.get_future()
        # Any other future of torch's may hold views, or for parts of unequal size no tensor, and so no event.
        self.wait()
        return _ready(self._outputs)

    def get_future_result(self) -> Future[Any]:
        return self._work.get_future_result()

    def block_current_stream(self) -> None:
        self.wait()

    synchronize = block_current_stream


def _ready(tensors: Tensors) -> Future[Any]:
    """Whoever waits for it waits for all that the current stream holds now."""
    future = Future[Any](devices=list({tensor.device for tensor in tensors}))
    future.set_result(list(tensors))
    return future


def _flat(tensors: Tensors) -> list[Tensor]:
    """torch chooses NCCL's algorithm by the shapes in a list, which ranks need not agree on."""
    return [tensor.detach().view(-1) for tensor in tensors]


def _apart(whole: Tensor, part: Tensor, index: int) -> bool:
    """Whether NCCL can take the two: `part` lies outside `whole`, or is exactly this rank's share of it."""
    offset = part.data_ptr() - whole.data_ptr()
    return offset == index * part.nbytes or offset >= whole.nbytes or -offset >= part.nbytes


class Forwarder:
    """`options` are the group's `pg_options`."""

    def __init__(self, group: Group, batch: Batch, options: Any) -> None:
        self._group, self._batch = group, batch
        self._options = options if getattr(options, "backend", None) == "nccl" else None
        self._direct: Any = None

    def connect(self, device: torch.device) -> bool:
        self._direct = self._direct or direct.connect(self._group, device, self._options)
        return bool(self._direct)

    def set_timeout(self, seconds: float) -> None:
        if self._direct:
            self._direct.communicator.set_timeout(seconds)

    def _takes(self, tensors: Tensors, op: Any = None) -> bool:
        first = tensors[0]
        if first.dtype not in _TYPES or any(each.is_sparse or each.dtype != first.dtype for each in tensors):
            return False
        known = _FOR_FLOATS if first.dtype in _FLOATS else _FOR_ANY_TYPE
        return (op is None or op.op in known) and self.connect(first.device)

    def _plain(self, tensor: Tensor) -> Tensor:
        """One GPU of a rank serves all its others, since ranks need not change devices in step."""
        device = self._direct.communicator.device
        return layouts.plain(tensor if tensor.device == device else tensor.detach().to(device))

    def _start(
        self, call: Call, opts: Any, outputs: Tensors, enqueue: Callable[[Any, list[Tensor]], dist.Work]
    ) -> dist.Work:
        """`enqueue(group, targets)` always asks for a Work: the timeout and the reports need one."""
        targets = [*map(self._plain, outputs)]
        if len(targets) > 1 and layouts.overlap(targets):
            targets = [target.detach().clone() for target in targets]
        work = self._direct.start(call, lambda group: enqueue(group, targets))
        if copied := not all(map(operator.is_, outputs, targets)):
            work.wait()
            with torch.inference_mode():
                for output, target in zip(outputs, targets, strict=True):
                    output.data.copy_(target)
        if opts is not None and not opts.asyncOp:
            work.wait()
            return FINISHED
        future = _ready(outputs) if copied else None
        return self._batch.add(Enqueued(self._group.engine, call, work, outputs, future))

    def _sources(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        return layouts.unaliased([*map(self._plain, inputs)], outputs)

    def allreduce(self, tensors: Tensors, opts: Any) -> dist.Work | None:
        if not self._takes(tensors, op := opts.reduceOp):
            return None

        def enqueue(group: Any, targets: list[Tensor]) -> dist.Work:
            if len(targets) == 1:
                return group.allreduce(targets, op)
            return group.allreduce_coalesced(targets, nccl.options(dist.AllreduceCoalescedOptions, op))

        return self._start(calls.allreduce(self._group, tensors, calls.operation(op)), opts, tensors, enqueue)

    def reduce(self, tensor: Tensor, opts: Any) -> dist.Work | None:
        if not self._takes([tensor], op := opts.reduceOp):
            return None
        call = calls.reduce(self._group, tensor, opts.rootRank, calls.operation(op))
        return self._start(call, opts, [tensor], lambda group, own: group.reduce(*own, opts.rootRank, op))

    def broadcast(self, tensors: Tensors, root: int, opts: Any) -> dist.Work | None:
        if len(tensors) > 1 or not self._takes(tensors):
            return None
        call = calls.broadcast(self._group, tensors, root)
        return self._start(call, opts, tensors, lambda group, own: group.broadcast(*own, root))

    def allgather(self, outputs: Tensors, tensor: Tensor, opts: Any) -> dist.Work | None:
        if not self._takes([tensor]):
            return None
        call, sources = calls.allgather(self._group, outputs, tensor), self._sources([tensor], outputs)

        @torch.inference_mode()  # torch copies into the outputs, which may have been made in that mode
        def enqueue(group: Any, targets: list[Tensor]) -> dist.Work:
            return group.allgather([_flat(targets)], _flat(sources))

        return self._start(call, opts, outputs, enqueue)

    def allgather_single(self, outputs: Tensors, inputs: Tensors, opts: Any) -> dist.Work | None:
        if not self._takes(inputs):
            return None
        call = self._describe("allgather", {}, outputs, inputs, inputs)

        def enqueue(group: Any, targets: list[Tensor]) -> dist.Work:
            sources = [
                part if _apart(whole, part, self._group.index) else part.detach().clone()
                for whole, part in zip(targets, map(self._plain, inputs), strict=True)
            ]
            if len(targets) == 1:
                return nccl.all_gather_single(group, *targets, *sources)
            return group.allgather_into_tensor_coalesced(targets, sources)

        return self._start(call, opts, outputs, enqueue)

    def reducescatter(self, output: Tensor, inputs: Tensors, opts: Any) -> dist.Work | None:
        if not self._takes([output], op := opts.reduceOp):
            return None
        call = calls.reducescatter(self._group, output, inputs, calls.operation(op))
        parts, how = _flat(self._sources(inputs, [output])), nccl.options(dist.ReduceScatterOptions, op)
        return self._start(
            call, opts, [output], lambda group, own: group.reduce_scatter(_flat(own), [parts], how)
        )

    def reducescatter_single(self, outputs: Tensors, inputs: Tensors, opts: Any) -> dist.Work | None:
        if not self._takes(outputs, op := opts.reduceOp):
            return None
        call = self._describe("reducescatter", calls.operation(op).options(), inputs, outputs, inputs)

        def enqueue(group: Any, targets: list[Tensor]) -> dist.Work:
            sources = [
                whole if _apart(whole, part, self._group.index) else whole.detach().clone()
                for whole, part in zip(map(self._plain, inputs), targets, strict=True)
            ]
            how = nccl.options(dist.ReduceScatterOptions, op)
            if len(targets) == 1:
                return nccl.reduce_scatter_single(group, targets[0], sources[0], how)
            return group.reduce_scatter_tensor_coalesced(targets, sources, how)

        return self._start(call, opts, outputs, enqueue)

    def _describe(
        self, kind: str, options: dict[str, Any], wholes: Tensors, parts: Tensors, inputs: Tensors
    ) -> Call:
        """As calls.py would, but without cutting each tensor into a view for every member."""
        for whole, part in zip(wholes, parts, strict=True):
            calls.shares(kind, self._group, whole, part)
        described = tuple(calls.counted(tensor, tensor.numel())[0] for tensor in inputs)
        return self._group.call(kind, None, options=options, tensors=described)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> dist.Work | None:
        if not self._takes(inputs):
            return None
        call, sources = calls.alltoall(self._group, outputs, inputs), list(self._sources(inputs, outputs))
        return self._start(call, opts, outputs, lambda group, own: group.alltoall(own, sources))

    def alltoall_single(
        self, output: Tensor, tensor: Tensor, output_splits: list[int], splits: list[int], opts: Any
    ) -> dist.Work | None:
        if not self._takes([tensor]):
            return None
        call = calls.alltoall_single(self._group, output, tensor, output_splits, splits)
        sources, (_, sent, due) = _flat(self._sources([tensor], [output])), call.note
        return self._start(
            call, opts, [output], lambda group, own: group.alltoall_base(*_flat(own), *sources, due, sent)
        )
