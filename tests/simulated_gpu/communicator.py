"""The simulated NCCL's communicator: a thread that moves the data of one group's calls through Gloo."""

import queue
import threading
import time
import zlib
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

_SUCCESS, _TIMEOUT, _ERROR = range(3)  # c10d::WorkResult
_NO_TYPE = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_IN_PAIRS = ("send", "recv", "start", "end")


class Call(NamedTuple):
    kind: str
    dtype: str
    bytes: int  # of this rank's input, or of what recv receives


class Device:
    """What all communicators of a process share."""

    def __init__(self):
        self.calls, self.endings = [], []
        self.hung = self.broken = self.capturing = False


class _Stuck(Exception):
    """The call will never finish by itself."""


class Communicator:
    """Its tensors are the host's aliases. As in NCCL, calls that do not fit and a dead peer are a hang."""

    def __init__(self, device, store, rank, size, options):
        self._device, self._store, self._rank, self._size, self._options = device, store, rank, size, options
        self._gloo, self._aborted, self._coalescing = None, False, False
        self._sends, self._receipts = [], []
        self._queue, self._ending = queue.Queue(), threading.Lock()
        threading.Thread(target=self._serve, name="rondel-simulated-nccl", daemon=True).start()

    def connect(self):
        if self._gloo is None:
            options = dist.ProcessGroupGloo._Options()
            options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            options._timeout = timedelta(minutes=10)
            self._gloo = dist.ProcessGroupGloo(self._store, self._rank, self._size, options)

    def enqueue(self, ticket, kind, outputs, inputs, *details):
        if self._aborted:
            raise dist.DistBackendError("NCCL communicator was aborted.")
        tensors = inputs or outputs
        if any(tensor.dtype in _NO_TYPE for tensor in tensors):
            raise TypeError(f"NCCL has no type for {tensors[0].dtype}.")
        operations = [each.op.name for each in details if isinstance(each, dist.ReduceOp)]
        if {"BAND", "BOR", "BXOR"} & {*operations}:
            raise ValueError("NCCL has no bitwise reductions.")
        dtype = str(tensors[0].dtype).removeprefix("torch.") if tensors else ""
        call = Call(kind, dtype, sum(tensor.nbytes for tensor in tensors))
        if kind not in ("start", "end"):
            self._device.calls.append(call)
        self.connect()
        size = 0 if kind == "alltoall" else sum(each.nbytes for each in outputs if kind == "allgather")
        digest = zlib.crc32(repr((kind, size if kind in ("alltoall", "allgather") else call)).encode())
        watched = not self._device.capturing
        self._queue.put((ticket, watched, time.monotonic(), digest, kind, outputs, (inputs, *details)))

    def shutdown(self):
        with self._ending:
            self._device.endings.append("shutdown")
            self._queue.join()
            self._aborted = True
            self._queue.put(None)

    def abort(self):
        with self._ending:  # as in torch, it cannot end a shutdown that waits
            self._device.endings.append("abort")
            self._aborted = True
            self._queue.put(None)

    def _serve(self):
        while job := self._queue.get():
            self._run(*job)
            del job  # with its tensors
            self._queue.task_done()
        self._queue.task_done()

    @torch.inference_mode()
    def _run(self, ticket, watched, enqueued, digest, kind, outputs, arguments):
        self._ticket, self._enqueued = ticket, enqueued
        try:
            self._until(lambda: not self._device.hung and not self._device.broken)
            if kind not in _IN_PAIRS:
                self._finish(
                    self._gloo.allreduce([both := torch.tensor([digest, -digest])], dist.ReduceOp.MAX)
                )
                if both.sum():
                    raise _Stuck
            getattr(self, kind)(outputs, *arguments)
        except (_Stuck, RuntimeError):
            while not self._aborted:
                self._watch()
            for output in outputs:  # an aborted kernel ends like one that has finished
                _raw(output).fill_(255)
        ticket.complete()
        if watched:
            ticket.report(_SUCCESS)

    def _watch(self):
        """As torch's watchdog, which reports a failure but does not end the kernel."""
        waited = time.monotonic() - self._enqueued
        if self._device.broken:
            self._ticket.report(_ERROR)
        elif waited > self._options._timeout.total_seconds():
            self._ticket.report(_TIMEOUT)
        time.sleep(min(0.0001 + waited / 20, 0.01))

    def _until(self, done):
        while not self._aborted:
            if done():
                return
            self._watch()
        raise _Stuck

    def _finish(self, work):
        self._until(work.is_completed)
        work.wait()

    def _reduced(self, tensor, op):
        kind, total = op.op.name, _flat(tensor).clone()
        if kind == "PREMUL_SUM":
            total *= op.__getstate__()[1]
        if kind == "AVG" and total.is_floating_point():
            total *= 1 / self._size
        summed = dist.ReduceOp.MAX if total.dtype == torch.bool else dist.ReduceOp.SUM
        self._finish(self._gloo.allreduce([total], summed if kind in ("SUM", "AVG", "PREMUL_SUM") else op))
        exact = kind != "AVG" or total.is_floating_point()
        return total if exact else total.div(self._size, rounding_mode="trunc")

    def _exchange(self, outputs, inputs):
        """One tensor for each rank on both sides."""
        due, sent = [each.nbytes for each in outputs], [each.nbytes for each in inputs]
        inbox = torch.empty(sum(due), dtype=torch.uint8)
        self._finish(self._gloo.alltoall_base(inbox, torch.cat([*map(_raw, inputs)]), due, sent))
        for output, part in zip(outputs, inbox.split(due), strict=True):
            _raw(output).copy_(part)

    def allreduce(self, tensors, _, op):
        for tensor in tensors:
            _flat(tensor).copy_(self._reduced(tensor, op))

    def reduce(self, tensors, _, op, root):
        total = self._reduced(*tensors, op)
        if self._rank == root:
            _flat(*tensors).copy_(total)

    def broadcast(self, tensors, _, root):
        self._finish(self._gloo.broadcast(copy := _raw(*tensors).clone(), root))
        _raw(*tensors).copy_(copy)

    def allgather(self, outputs, inputs, listed):
        rows = [outputs] if listed else [_flat(output).view(self._size, -1).unbind() for output in outputs]
        for row, tensor in zip(rows, inputs, strict=True):
            self._exchange(row, [tensor] * self._size)

    def reduce_scatter(self, outputs, inputs, op, listed):
        rows = [inputs] if listed else [_flat(tensor).view(self._size, -1).unbind() for tensor in inputs]
        for output, row in zip(outputs, rows, strict=True):
            _flat(output).copy_([self._reduced(part, op) for part in row][self._rank])

    def alltoall(self, outputs, inputs, *splits):
        if splits:
            outputs, inputs = (
                whole.split(sizes) if sizes else whole.tensor_split(self._size)
                for (whole,), sizes in zip((outputs, inputs), splits, strict=True)
            )
        self._exchange(outputs, inputs)

    def send(self, _, tensors, peer):  # from a copy, so it need not wait for the receiver
        self._sends.append(self._gloo.send([_raw(*tensors).clone()], peer, 0))

    def recv(self, tensors, _, peer):
        self._receipts.append(self._gloo.recv([_raw(*tensors)], peer, 0))
        if not self._coalescing:
            self.end()

    def barrier(self, *_):
        self._finish(self._gloo.barrier())

    def start(self, *_):
        self._coalescing = True

    def end(self, *_):
        self._coalescing = False
        while self._receipts:
            self._receipts.pop(0).wait()


def _flat(tensor):
    """In the order of memory, which is all that NCCL sees."""
    return tensor.as_strided([tensor.numel()], [1])


def _raw(tensor):
    return _flat(tensor).view(torch.uint8)
