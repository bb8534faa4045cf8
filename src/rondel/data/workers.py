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
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any

import torch

from rondel import settings
from rondel.compat.dataloader import worker_info
from rondel.data import open_files
from rondel.data.batch_buffers import BatchBuffer
from rondel.data.options import Options
from rondel.data.order import keys
from rondel.data.seeding import Seeder
from rondel.profile import workers as profile
from rondel.system.processes import describe_exit
from rondel.text.messages import say

_MAX_LENT = 3  # batches that the user can hold without a copy
_CHECK_SECONDS = 0.25


class WorkerInfo:
    """What `get_worker_info()` returns in a worker. It records in `asked` what the dataset wanted to know."""

    def __init__(self, number: int, count: int, seed: int, dataset: Any) -> None:
        self.number, self.count, self.seed, self.dataset = number, count, seed, dataset
        self.asked: set[str] = set()

    @classmethod
    def all(cls, count: int, dataset: Any, seed: int, epoch: int, rank: int = 0) -> "list[WorkerInfo]":
        first = keys(seed, f"workers {epoch} {rank}")[0] >> 1
        return [cls(number, count, first + number, dataset) for number in range(count)]

    @property
    def id(self) -> int:
        self.asked.add("id")
        return self.number

    @property
    def num_workers(self) -> int:
        self.asked.add("num_workers")
        return self.count


class _WorkerTraceback(Exception):
    """Shows where in the worker an error was raised."""


def _exit_with_parent(parent: int) -> None:
    # Not PR_SET_PDEATHSIG, which fires when the forking thread ends, nor the end of the socket, which
    # any later fork of the rank holds open.
    while os.getppid() == parent:
        time.sleep(_CHECK_SECONDS)
    os._exit(1)


def _detach(parent: int) -> None:
    gc.freeze()  # a collection would write to every inherited object, and trigger copy-on-write
    # Terminals and Slurm signal every process of a job. The rank decides, and may need batches to finish.
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_exit_with_parent, args=(parent,), name="rondel-parent", daemon=True).start()
    torch.set_num_threads(1)


def _serve(
    read: Callable[[Any], Any],
    info: WorkerInfo,
    options: Options,
    pipe: Connection,
    buffers: list[BatchBuffer],
) -> None:
    started = False
    with worker_info(info):
        while True:
            task, buffer = pipe.recv()
            try:
                if options.worker_init_fn and not started:  # here, so that its error reaches the loop
                    Seeder([]).seed(info.seed)
                    options.worker_init_fn(info.number)
                started = True
                answer: Any = buffers[buffer].write(profile.timed(info.number, read, task))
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
    """Tasks go to the workers in turn, and what `read` makes of them comes back in the same order.

    A task is anything that can be pickled and has an `epoch`.
    """

    def __init__(
        self, read: Callable[[Any], Any], infos: list[WorkerInfo], options: Options, rank: int
    ) -> None:
        context = multiprocessing.get_context("fork")
        self._rank, self._timeout, self._ahead = rank, options.timeout, len(infos) * options.prefetch
        self._buffers = buffers = [BatchBuffer() for _ in range(self._ahead + _MAX_LENT + 1)]
        self._free = list(range(len(self._buffers)))
        self._tasks: Iterator[Any] = iter(())
        self._pending: deque[tuple[Any, int, int]] = deque()  # a task, its worker and its buffer
        self._turn = 0
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []
        # Runs when this object goes, and at exit before multiprocessing waits for its children.
        self.close = Finalize(self, _stop, (self._processes,), exitpriority=10)
        parent, offsets = os.getpid(), open_files.offsets()

        def work(info: WorkerInfo, pipe: Connection) -> None:
            _detach(parent)
            open_files.reopen(offsets)
            _serve(read, info, options, pipe, buffers)

        for info in infos:
            ours, theirs = context.Pipe()
            process = context.Process(target=work, args=(info, theirs), name="rondel-loader", daemon=True)
            with theirs:
                process.start()
            self._processes.append(process)
            self._pipes.append(ours)

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    @property
    def next_task(self) -> Any:
        return self._pending[0][0] if self._pending else None

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # Ctrl-C included: a message may be half read
            self.close()
            raise

    def start(self, tasks: Iterator[Any]) -> None:
        """Drop what has been read ahead, and go on with `tasks`."""
        with self._closing_on_error():
            while self._pending:
                self._free.append(self._receive()[0])
            self._tasks = tasks
            self._request()

    def read(self) -> Any:
        """The result of `next_task`."""
        with self._closing_on_error():
            buffer, answer = self._receive()
            if isinstance(answer, list):
                lend = sum(each.lent for each in self._buffers) < _MAX_LENT
                batch = self._buffers[buffer].read(answer, lend=lend)
            self._request()
            self._free.append(buffer)
        if isinstance(answer, list):
            return batch
        raise answer[0] from _WorkerTraceback(f"in a loader worker\n{answer[1]}")

    def _request(self) -> None:
        for task in islice(self._tasks, self._ahead - len(self._pending)):
            buffer = next(buffer for buffer in reversed(self._free) if not self._buffers[buffer].lent)
            self._free.remove(buffer)
            worker = self._turn = (self._turn + 1) % len(self._pipes)
            with suppress(ConnectionError):  # the wait for the answer reports a dead worker
                self._pipes[worker].send((task, buffer))
            self._pending.append((task, worker, buffer))

    def _receive(self) -> tuple[int, Any]:
        task, worker, buffer = self._pending.popleft()
        pipe, process = self._pipes[worker], self._processes[worker]
        name = f"Rank {self._rank}'s loader worker {process.pid}, reading for epoch {task.epoch},"
        poller = select.poll()
        poller.register(pipe, select.POLLIN)
        waited, warned = 0.0, False
        while not (ready := poller.poll(_CHECK_SECONDS * 1000)) and process.is_alive():
            waited += _CHECK_SECONDS  # not the clock, which goes on while the job is suspended
            stall = f"{name} has sent no batch for {waited:.0f} s"
            if 0 < self._timeout <= waited:  # the type that DataLoader raises
                raise RuntimeError(f"{stall}, and has timed out: the loader's timeout is {self._timeout} s.")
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
        raise RuntimeError(f"{name} {describe_exit(code, hint)}")
