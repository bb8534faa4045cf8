"""The ProcessGroup that torch calls. Methods that torch has renamed since 2.8 have both names."""

from collections.abc import Callable
from datetime import timedelta
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rondel.backend import calls, monitored_barrier, p2p
from rondel.backend.forwarding import Forwarder
from rondel.backend.work import FINISHED, Batch, Work
from rondel.compat import dynamo
from rondel.compat.distributed import OwnBackend
from rondel.runtime import cached_calls, direct
from rondel.runtime.call import Call
from rondel.runtime.group import Group

Tensors = list[Tensor]

_REDUCE, _ROOTED = dist.AllreduceOptions(), dist.ReduceOptions()  # for callers that pass no options


def _listed(tensors: Any) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _reducing(opts: Any) -> Any:
    """Direct callers may pass an operation in place of options."""
    if isinstance(opts, dist.ReduceOp | dist.ReduceOp.RedOpType):
        opts, op = dist.AllreduceOptions(), opts
        opts.reduceOp = op
    return opts


class ProcessGroupRondel(OwnBackend):
    def __init__(self, group: Group, name: str, close: Callable[[], None], options: Any = None) -> None:
        super().__init__(group.index, group.size)
        self._options, self._batch = options, Batch()
        self._space, self._name, self._description = name, "", ""
        self.attach(group, close)
        monitored_barrier.allow(ProcessGroupRondel)

    def attach(self, group: Group, close: Callable[[], None]) -> None:
        """Also called after an elastic reset, with the next job's ranks."""
        self._group, self._engine, self._close = group, group.engine, close
        self._p2p = p2p.PointToPoint(group, self._space)
        self._gpu = Forwarder(group, self._batch, self._options)

    def spans_job(self) -> bool:
        return self._group.size == len(self._engine.hosts)

    def getRank(self) -> int:
        return self._group.index

    def getSize(self) -> int:
        return self._group.size

    rank, size = getRank, getSize

    def _start(self, call: Call, outputs: Tensors, opts: Any) -> dist.Work:
        if opts is None or opts.asyncOp:
            return self._batch.add(Work(self._engine, self._engine.submit(call), outputs))
        self._engine.run(call)
        return FINISHED

    def allreduce(self, tensors: Any, opts: Any = _REDUCE, op: Any = None) -> dist.Work:
        if type(tensors) is not list or type(opts) is not dist.AllreduceOptions or op is not None:
            tensors, opts = _listed(tensors), _reducing(opts if op is None else op)
        if tensors and tensors[0].is_cuda and (work := self._gpu.allreduce(tensors, opts)):
            return work
        how = calls.operation(opts.reduceOp)
        if opts.asyncOp or len(tensors) != 1 or tensors[0].is_sparse:
            return self._start(calls.allreduce(self._group, tensors, how), tensors, opts)
        tensor = calls.squeezed(tensors[0])
        cached_calls.allreduce(self._group, None, tensor, tensor, how)
        return FINISHED

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any = _ROOTED) -> dist.Work:
        (tensor,) = tensors
        if tensor.is_cuda and (work := self._gpu.reduce(tensor, opts)):
            return work
        call = calls.reduce(self._group, tensor, opts.rootRank, calls.operation(opts.reduceOp))
        return self._start(call, tensors, opts)

    def broadcast(self, tensors: Any, opts: Any = 0, root: int | None = None) -> dist.Work:
        if isinstance(opts, int):
            root, opts = opts if root is None else root, None
        else:
            root = opts.rootRank
        tensors = _listed(tensors)
        if tensors and tensors[0].is_cuda and (work := self._gpu.broadcast(tensors, root, opts)):
            return work
        if opts is None or opts.asyncOp or len(tensors) != 1 or not 0 <= root < self._group.size:
            return self._start(calls.broadcast(self._group, tensors, root), tensors, opts)
        cached_calls.broadcast(self._group, None, calls.squeezed(tensors[0]), self._group.members[root])
        return FINISHED

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        ((outputs,), (tensor,)) = ([outputs], [inputs]) if isinstance(inputs, Tensor) else (outputs, inputs)
        if tensor.is_cuda and (work := self._gpu.allgather(outputs, tensor, opts)):
            return work
        return self._start(calls.allgather(self._group, outputs, tensor), outputs, opts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        columns = zip(zip(*outputs, strict=True), inputs, strict=True)
        parts = [calls.allgather(self._group, column, tensor) for column, tensor in columns]
        if any(part.note for part in parts):
            raise ValueError("all_gather_coalesced needs each output to be as large as its input.")
        return self._start(calls.together(parts), [tensor for row in outputs for tensor in row], opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        if input.is_cuda and (work := self._gpu.allgather_single([output], [input], opts)):
            return work
        if opts is None or opts.asyncOp:
            return self._start(calls.allgather_single(self._group, output, input), [output], opts)
        cached_calls.exchange(self._group, calls.allgather_single, output, input)
        return FINISHED

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        if inputs and inputs[0].is_cuda and (work := self._gpu.allgather_single(outputs, inputs, opts)):
            return work
        parts = [calls.allgather_single(self._group, *pair) for pair in zip(outputs, inputs, strict=True)]
        return self._start(calls.together(parts), outputs, opts)

    allgather_into_tensor_coalesced = all_gather_single_coalesced

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = _REDUCE) -> dist.Work:
        (output,), (parts,) = outputs, inputs
        if output.is_cuda and (work := self._gpu.reducescatter(output, parts, opts)):
            return work
        call = calls.reducescatter(self._group, output, parts, calls.operation(opts.reduceOp))
        return self._start(call, outputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = _REDUCE) -> dist.Work:
        if output.is_cuda and (work := self._gpu.reducescatter_single([output], [input], opts)):
            return work
        op = calls.operation(opts.reduceOp)
        if opts.asyncOp:
            return self._start(calls.reducescatter_single(self._group, output, input, op), [output], opts)
        cached_calls.exchange(self._group, calls.reducescatter_single, output, input, op)
        return FINISHED

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = _REDUCE
    ) -> dist.Work:
        if outputs and outputs[0].is_cuda and (work := self._gpu.reducescatter_single(outputs, inputs, opts)):
            return work
        op, pairs = calls.operation(opts.reduceOp), zip(outputs, inputs, strict=True)
        parts = [calls.reducescatter_single(self._group, output, tensor, op) for output, tensor in pairs]
        return self._start(calls.together(parts), outputs, opts)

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
        if inputs and inputs[0].is_cuda and (work := self._gpu.alltoall(outputs, inputs, opts)):
            return work
        return self._start(calls.alltoall(self._group, outputs, inputs), outputs, opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_splits: list[int], splits: list[int], opts: Any = None
    ) -> dist.Work:
        if input.is_cuda and (work := self._gpu.alltoall_single(output, input, output_splits, splits, opts)):
            return work
        if output_splits or splits or opts is None or opts.asyncOp:
            call = calls.alltoall_single(self._group, output, input, output_splits, splits)
            return self._start(call, [output], opts)
        cached_calls.exchange(self._group, calls.alltoall_single, output, input)
        return FINISHED

    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> dist.Work:
        if self._group.routes.nccl and opts and not opts.asyncOp:  # as on NCCL, it also waits for the GPU
            self._engine.settle(self._space)
        call = self._group.call("barrier", None)
        call.timeout = max(0, opts.timeout.total_seconds()) if opts else 0
        return self._start(call, [], opts)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        monitored_barrier.run(self._group, self._space, timeout)

    def send(self, tensors: Tensors, target: int, tag: int) -> dist.Work:
        (tensor,) = tensors
        return self._batch.add(self._p2p.send(tensor, target, tag))

    def recv(self, tensors: Tensors, source: int, tag: int) -> dist.Work:
        (tensor,) = tensors
        return self._batch.add(self._p2p.recv(tensor, source, tag))

    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work:
        (tensor,) = tensors
        return self._batch.add(self._p2p.receive_any(tensor, tag))

    def start_coalescing(self) -> None:
        """torch itself joins the allreduces, allgathers and reducescatters. Others start one by one."""
        self._batch.works = []

    def end_coalescing(self) -> dist.Work:
        works, self._batch.works = self._batch.works, None
        return Batch(works)

    def bind(self, device: torch.device) -> None:
        """For `device_id`."""
        if device.type == "cuda":
            self._gpu.connect(device)

    def set_timeout(self, timeout: timedelta) -> None:
        if self._space in self._engine.timeouts:
            self._engine.timeouts[self._space] = timeout.total_seconds()
            self._gpu.set_timeout(timeout.total_seconds())

    def abort(self) -> None:
        direct.abort(self._group, self._space)
        self.shutdown()

    def shutdown(self) -> None:
        if self._group.routes.direct.get(self._group.owner):
            direct.ends_well(self._engine, self._space)
        if self._engine.timeouts.pop(self._space, None) is not None:
            self._p2p.close()
            pending = any(call.key[1].split()[0] == self._space for call in self._engine.calls())
            if not pending and not self._engine.failure:  # otherwise the job's end releases it
                self._group.release()
            self._close()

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


# torch.compile would trace each method that C++ calls, as DDP's reducer does in a compiled forward pass.
for _kind in ProcessGroupRondel, Work, Batch, type(FINISHED):
    for _method in vars(_kind).values():
        if isinstance(_method, FunctionType) and _method.__name__ not in ("getRank", "getSize"):
            dynamo.disable(_method)
