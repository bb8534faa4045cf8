"""torch's handles for calls."""

import contextlib
import threading
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from rondel.agreement import events
from rondel.compat import autograd
from rondel.errors import HorovodInternalError
from rondel.runtime.call import Call
from rondel.runtime.engine import Engine


def timed_out(title: str, timeout: timedelta) -> HorovodInternalError:
    """For a `wait` with a timeout of its own."""
    seconds = timeout.total_seconds()
    return HorovodInternalError(
        f"{title} did not finish within {seconds:g} s. It goes on, and can be waited for again."
    )


class Finished(dist.Work):
    """For blocking calls. None would do for Python's callers, but crashes those in C++."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


FINISHED = Finished()


class Batch(dist.Work):
    """For torch's coalescing manager: collects the calls that are started while it is open."""

    def __init__(self, works: list[dist.Work] | None = None) -> None:
        super().__init__()
        self.works = works

    def add(self, work: dist.Work) -> dist.Work:
        if self.works is not None:
            self.works.append(work)
        return work

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout or timedelta(0)) for work in self.works or ())

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self.works or ())


class Work(dist.Work):
    """`outputs` are the value of its future."""

    def __init__(self, engine: Engine, call: Call, outputs: list[Tensor]) -> None:
        super().__init__()
        self._engine, self._call, self._outputs = engine, call, outputs
        self._promises: list[Future[Any]] = []
        self._waiting = False

    def wait(self, timeout: timedelta | None = None) -> bool:
        call = self._call
        if timeout and not call.done:
            deadline = time.monotonic() + timeout.total_seconds()
            self._engine.until(call, lambda: call.done or time.monotonic() > deadline)
            if not call.done:
                raise timed_out(call.title, timeout)
        self._waiting = True
        try:
            if not call.done:
                self._engine.wait(call)
        finally:
            self._waiting = False
            self._resolve_futures()
        if call.error:
            raise call.error
        return True

    def is_completed(self) -> bool:
        self._engine.hasten(self._call)
        return self._call.done

    def is_success(self) -> bool:
        return not self._call.error

    def exception(self) -> BaseException | None:
        return self._call.error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Future[Any]:
        self._engine.hasten(self._call)
        self._promises.append(promise := Future[Any]())
        if not self._call.done:
            self._call.on_done = self._on_done
        # C++ would take an exception set on a future for its value, but sees one raised by a callback.
        future = promise.then(self._value)
        self._resolve_futures()
        if autograd.graph_task_id() >= 0 and self._call.spec[0] != events.P2P:
            # DDP waits for its futures in C++ when the backward pass ends. Waiting just before that tells
            # the other ranks, so a deadlock is found, and lets errors keep their class.
            autograd.queue_callback(self.wait)  # type: ignore[arg-type]
        return future

    def _value(self, _: Future[Any]) -> list[Tensor]:
        if self._call.error:
            raise self._call.error
        return self._outputs

    def _on_done(self, call: Call) -> None:
        # A future's callbacks may wait for further calls, so they must not run inside the engine.
        call.on_done = None
        if not self._waiting:
            threading.Thread(target=self._resolve_futures, name="rondel-future", daemon=False).start()

    def _resolve_futures(self) -> None:
        if self._promises and self._call.done:
            with contextlib.suppress(IndexError):  # another thread may take the last one
                while True:
                    self._promises.pop().set_result(None)
