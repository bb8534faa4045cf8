"""Worker processes that read batches ahead of their rank.

Workers are always forked, whatever multiprocessing's start method is. A spawned worker would be sent a
pickle of the dataset, and the pickle of a memory-mapped array holds all of its contents.
"""

import gc
import multiprocessing
import os
import pickle
import select
import signal
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any

import torch

from rondel import settings
from rondel.data.batch_buffers import BatchBuffer
from rondel.data.order import Step
from rondel.data.reader import Reader
from rondel.system.processes import describe_exit
from rondel.text.messages import say

_PREFETCH = 2  # batches in flight for each worker
_MAX_LENT = 3  # batches that the user can hold without a copy
_CHECK_SECONDS = 0.25


class _WorkerTraceback(Exception):
    """Shows where in the worker an error was raised."""


def _exit_with_parent(parent: int) -> None:
    # Not PR_SET_PDEATHSIG, which fires when the forking thread ends, nor the end of the socket, which
    # any later fork of the rank holds open.
    while os.getppid() == parent:
        time.sleep(_CHECK_SECONDS)
    os._exit(1)


def _serve(reader: Reader, pipe: Connection, buffers: list[BatchBuffer], parent: int) -> None:
    gc.freeze()  # a collection would write to every inherited object, and trigger copy-on-write
    # Terminals and Slurm signal every process of a job. The rank decides, and may need batches to finish.
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_exit_with_parent, args=(parent,), name="rondel-parent", daemon=True).start()
    torch.set_num_threads(1)
    while True:
        step, buffer = pipe.recv()
        try:
            answer: Any = buffers[buffer].write(reader.read(step))
        except Exception as error:
            answer = _picklable(error), traceback.format_exc()
        pipe.send(answer)


def _picklable(error: Exception) -> Exception:
    """The error itself if it survives a pickle, and its text otherwise."""
    with suppress(Exception):
        return pickle.loads(pickle.dumps(error))
    return RuntimeError(f"{type(error).__name__}: {error}")


def _stop(processes: list[Any]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.join(10)


class Workers:
    """Steps go to the workers in turn, and their batches come back in the same order."""

    def __init__(self, count: int, reader: Reader) -> None:
        context = multiprocessing.get_context("fork")
        self._buffers = [BatchBuffer() for _ in range(count * _PREFETCH + _MAX_LENT + 1)]
        self._free = list(range(len(self._buffers)))
        self._pending: deque[tuple[Step, int, int]] = deque()  # with its worker and its buffer
        self._turn = 0
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []
        # Runs when this object goes, and at exit before multiprocessing waits for its children.
        self.close = Finalize(self, _stop, (self._processes,), exitpriority=10)
        for _ in range(count):
            ours, theirs = context.Pipe()
            arguments = reader, theirs, self._buffers, os.getpid()
            process = context.Process(target=_serve, args=arguments, name="rondel-loader", daemon=True)
            with theirs:
                process.start()
            self._processes.append(process)
            self._pipes.append(ours)

    def read(self, step: Step) -> Any:
        try:
            if self._pending and self._pending[0][0] != step:
                while self._pending:  # drop what was prefetched for other steps
                    self._free.append(self._receive()[0])
            if not self._pending:
                self._request(step)
            buffer, answer = self._receive()
            if isinstance(answer, list):
                lend = sum(each.lent for each in self._buffers) < _MAX_LENT
                batch = self._buffers[buffer].read(answer, lend=lend)
            self._request((self._pending[-1][0] if self._pending else step).following())
            self._free.append(buffer)
        except BaseException:  # Ctrl-C included: a message may be half read
            self.close()
            raise
        if isinstance(answer, list):
            return batch
        raise answer[0] from _WorkerTraceback(f"in a loader worker\n{answer[1]}")

    def _request(self, step: Step | None) -> None:
        """Request `step` and those after it, until every worker has `_PREFETCH` of them."""
        while step and len(self._pending) < _PREFETCH * len(self._pipes):
            buffer = next(buffer for buffer in reversed(self._free) if not self._buffers[buffer].lent)
            self._free.remove(buffer)
            worker = self._turn = (self._turn + 1) % len(self._pipes)
            with suppress(ConnectionError):  # the wait for the answer reports a dead worker
                self._pipes[worker].send((step, buffer))
            self._pending.append((step, worker, buffer))
            step = step.following()

    def _receive(self) -> tuple[int, Any]:
        step, worker, buffer = self._pending.popleft()
        pipe, process = self._pipes[worker], self._processes[worker]
        poller = select.poll()
        poller.register(pipe, select.POLLIN)
        waited, warned = 0.0, False
        while not (ready := poller.poll(_CHECK_SECONDS * 1000)) and process.is_alive():
            waited += _CHECK_SECONDS  # not the clock, which goes on while the job is suspended
            stall = f"{_name(step, process)} has sent no batch for {waited:.0f} s"
            if waited > settings.stall_shutdown_time():
                raise TimeoutError(f"{stall}, which is over HOROVOD_STALL_SHUTDOWN_TIME_SECONDS.")
            if waited > settings.stall_warning_time() and not warned:
                warned = True
                say(f"{stall}; still waiting")
        if ready:
            with suppress(EOFError, OSError):
                return buffer, pipe.recv()
        process.join(10)
        code = process.exitcode or 0
        hint = {
            -signal.SIGKILL: "It may have run out of memory: try fewer workers or smaller batches.",
            -signal.SIGBUS: "A data file may have been cut short or replaced while in use.",
        }.get(code, "Use num_workers=0 to see the fault in this process.")
        raise RuntimeError(f"{_name(step, process)} {describe_exit(code, hint)}")


def _name(step: Step, process: Any) -> str:
    return f"Rank {step.plan.rank}'s loader worker {process.pid}, reading for epoch {step.epoch},"
