"""The ProcessGroup that torch calls. Methods that torch has renamed since 2.8 have both names."""

import inspect
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rondel.backend import calls
from rondel.backend.p2p import AnyReceipt, Mail, Receipt
from rondel.backend.repeats import Repeats
from rondel.backend.timeouts import Timeouts
from rondel.backend.work import FINISHED, Work
from rondel.runtime import shortcut
from rondel.runtime.engine import Call
from rondel.runtime.group import Group

Tensors = list[Tensor]
_ProcessGroup: Any = dist.ProcessGroup  # its stubs list overloads that only C++ has

_REDUCE, _ROOTED = dist.AllreduceOptions(), dist.ReduceOptions()  # for callers that pass no options
# send and recv have no options that say whether the caller will wait at once, which is much cheaper.
_BLOCKING = inspect.unwrap(dist.send).__code__, inspect.unwrap(dist.recv).__code__


def _caller_waits() -> bool:
    frame = sys._getframe(2).f_back  # past the method, and torch's isend or irecv
    return frame is not None and (frame.f_code is _BLOCKING[0] or frame.f_code is _BLOCKING[1])


def _listed(tensors: Any) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _reducing(opts: Any) -> Any:
    """Direct callers may pass an operation in place of options."""
    if isinstance(opts, dist.ReduceOp | dist.ReduceOp.RedOpType):
        opts, op = dist.AllreduceOptions(), opts
        opts.reduceOp = op
    return opts


class ProcessGroupRondel(_ProcessGroup):
    # torch asks a group's backend for these. This class is its own backend.
    supports_splitting = supports_coalescing = False

    def __init__(self, group: Group, space: str, timeouts: Timeouts, close: Callable[[], None]) -> None:
        super().__init__(group.index, group.size)
        self._group, self._engine, self._close = group, group.engine, close
        self._space, self._timeouts = space, timeouts
        self._mail = Mail(group, space, timeouts)
        self._allgathers = Repeats(group, calls.allgather_single)
        self._alltoalls = Repeats(group, calls.alltoall_single)
        self._name = self._description = ""

    def _start(self, call: Call, outputs: Tensors, opts: Any) -> dist.Work:
        if opts is None or opts.asyncOp:
            return Work(self._engine, self._engine.submit(call), outputs)
        self._engine.run(call)
        return FINISHED

    def allreduce(self, tensors: Any, opts: Any = _REDUCE, op: Any = None) -> dist.Work:
        if type(tensors) is not list or type(opts) is not dist.AllreduceOptions or op is not None:
            tensors, opts = _listed(tensors), _reducing(opts if op is None else op)
        how = calls.operation(opts.reduceOp)
        if opts.asyncOp or len(tensors) != 1 or tensors[0].is_sparse:
            return self._start(calls.allreduce(self._group, tensors, how), tensors, opts)
        tensor = calls.squeezed(tensors[0])
        shortcut.allreduce(self._group, None, tensor, tensor, how)
        return FINISHED

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any = _ROOTED) -> dist.Work:
        (tensor,) = tensors
        call = calls.reduce(self._group, tensor, opts.rootRank, calls.operation(opts.reduceOp))
        return self._start(call, tensors, opts)

    def broadcast(self, tensors: Any, opts: Any = 0, root: int | None = None) -> dist.Work:
        if isinstance(opts, int):
            root, opts = opts if root is None else root, None
        else:
            root = opts.rootRank
        tensors = _listed(tensors)
        return self._start(calls.broadcast(self._group, tensors, root), tensors, opts)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        ((outputs,), (tensor,)) = ([outputs], [inputs]) if isinstance(inputs, Tensor) else (outputs, inputs)
        return self._start(calls.allgather(self._group, outputs, tensor), outputs, opts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        columns = zip(zip(*outputs, strict=True), inputs, strict=True)
        parts = [calls.allgather(self._group, column, tensor) for column, tensor in columns]
        if any(part.note for part in parts):
            raise ValueError("all_gather_coalesced needs each output to be as large as its input.")
        return self._start(calls.together(parts), [tensor for row in outputs for tensor in row], opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        if opts is None or opts.asyncOp:
            return self._start(calls.allgather_single(self._group, output, input), [output], opts)
        self._allgathers.run(output, input)
        return FINISHED

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        parts = [calls.allgather_single(self._group, *pair) for pair in zip(outputs, inputs, strict=True)]
        return self._start(calls.together(parts), outputs, opts)

    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = _REDUCE) -> dist.Work:
        (output,), (parts,) = outputs, inputs
        call = calls.reducescatter(self._group, output, parts, calls.operation(opts.reduceOp))
        return self._start(call, outputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = _REDUCE) -> dist.Work:
        call = calls.reducescatter_single(self._group, output, input, calls.operation(opts.reduceOp))
        return self._start(call, [output], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = _REDUCE
    ) -> dist.Work:
        op, pairs = calls.operation(opts.reduceOp), zip(outputs, inputs, strict=True)
        parts = [calls.reducescatter_single(self._group, output, tensor, op) for output, tensor in pairs]
        return self._start(calls.together(parts), outputs, opts)

    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = _ROOTED) -> dist.Work:
        (tensor,), parts = inputs, outputs[0] if outputs else []
        return self._start(calls.gather(self._group, parts, tensor, opts.rootRank), parts, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = _ROOTED) -> dist.Work:
        return self._start(calls.gather_single(self._group, output, input, opts.rootRank), [output], opts)

    gather_into_tensor = gather_single

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = _ROOTED) -> dist.Work:
        (output,), parts = outputs, inputs[0] if inputs else []
        return self._start(calls.scatter(self._group, output, parts, opts.rootRank), outputs, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        return self._start(calls.alltoall(self._group, outputs, inputs), outputs, opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_splits: list[int], splits: list[int], opts: Any = None
    ) -> dist.Work:
        if output_splits or splits or opts is None or opts.asyncOp:
            call = calls.alltoall_single(self._group, output, input, output_splits, splits)
            return self._start(call, [output], opts)
        self._alltoalls.run(output, input)
        return FINISHED

    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> dist.Work:
        limit = opts.timeout.total_seconds() if opts else 0
        return self._start(self._group.call("barrier", None, note=limit if limit > 0 else None), [], opts)

    def send(self, tensors: Tensors, target: int, tag: int) -> dist.Work:
        (tensor,) = tensors
        call = self._mail.call(tensor, self._group.index, target, tag)
        if not _caller_waits():
            return Work(self._engine, self._engine.submit(call), tensors)
        self._engine.run(call)
        return FINISHED

    def recv(self, tensors: Tensors, source: int, tag: int) -> dist.Work:
        (tensor,) = tensors
        call = self._mail.call(tensor, source, self._group.index, tag)
        if not _caller_waits():
            return Receipt(self._engine, self._engine.submit(call), tensor, source)
        self._engine.run(call)
        return FINISHED

    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work:
        (tensor,) = tensors
        return AnyReceipt(self._mail, tensor, tag)

    def set_timeout(self, timeout: timedelta) -> None:
        if not self._mail.closed:
            self._timeouts.limits[self._space] = timeout.total_seconds()

    def shutdown(self) -> None:
        if not self._mail.closed:
            self._mail.closed = True
            self._close()

    abort = shutdown

    # No backend is registered with the C++ base, which would hand it any method that is missing here.
    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), *([torch.device("cuda")] if torch.backends.cuda.is_built() else [])]

    def _get_backend(self, device: torch.device) -> "ProcessGroupRondel":
        return self

    get_backend = _get_backend

    def getBackendName(self) -> str:
        return "rondel"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
