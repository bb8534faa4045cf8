"""Every rule about CUDA streams and events, for calls that the ranks agree on before they enqueue them.

Such a call may be performed by any thread, and later than it was made, while a stream belongs to a thread.

1. A blocking call is enqueued on its caller's streams, like any kernel. The CPU does not wait for it.
2. An asynchronous call is enqueued on streams of rondel's own, which wait for all that the caller had queued.
   So it runs beside what the caller queues next. Results that it allocates are marked as the caller's.
3. One that runs ahead is done once it is enqueued. Waiting for it holds back the waiter's streams, and the
   caller's, to which the memory of its inputs returns.
4. Any other is done only when the GPU has finished it, so its result is safe on every stream. With
   RONDEL_CUDA_CALLS=checked that holds for all calls, blocking ones too.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rondel.compat import distributed
from rondel.compat.serialization import sparse_parts
from rondel.transport import polling
from rondel.transport.interface import Tick

Perform = Callable[[Any], Any]
Streams = dict[int, torch.cuda.Stream]  # by device, the current one last

_last: int | None = None


@cache
def _own_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index, priority=-1)


def _current() -> Streams:
    global _last
    used = sorted(distributed.gpus_in_use(), key=torch.cuda.current_device().__eq__)
    _last = used[-1]
    return {index: torch.cuda.current_stream(index) for index in used}


@contextlib.contextmanager
def _entered(streams: Streams) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for index, stream in streams.items():
            stack.enter_context(torch.cuda.device(index))
            stack.enter_context(torch.cuda.stream(stream))
        yield


def on_callers(perform: Perform) -> Perform:
    """Rule 1. Call this where the call is made."""
    return _entered(_current())(perform)


class OnOwn:
    """`perform` under rule 2, and rule 4 if there is a `tick`. Make it after any copying of the inputs."""

    def __init__(self, perform: Perform, tick: Tick | None) -> None:
        self._perform, self._tick, self._callers = perform, tick, _current()
        self._queued = {index: caller.record_event() for index, caller in self._callers.items()}
        self._ends: dict[int, Any] = {}

    def __call__(self, given: Any) -> Any:
        own = {index: _own_stream(index) for index in self._queued}
        with _entered(own):
            for index, event in self._queued.items():
                own[index].wait_event(event)
            result = self._perform(given)
            self._ends = {index: stream.record_event() for index, stream in own.items()}
            if self._tick:
                _await(self._ends.values(), self._tick)
        for tensor in _tensors(result):
            if tensor.is_cuda:
                tensor.record_stream(self._callers[tensor.device.index])
        return result

    def join(self) -> None:
        """Rule 3."""
        for index, event in self._ends.items():
            self._callers[index].wait_event(event)
            torch.cuda.current_stream(index).wait_event(event)


def finish(tick: Tick) -> None:
    """Wait until the GPU has done all that this thread's streams hold, in a way that a failure can end."""
    _await([stream.record_event() for stream in _current().values()], tick)


def _await(events: Any, tick: Tick) -> None:
    for event in events:
        polling.until(event.query, tick)
    tick(None)  # a kernel that was aborted ends like one that has finished


def _tensors(result: Any) -> Iterator[Tensor]:
    if isinstance(result, Tensor):
        yield from sparse_parts(result) if result.is_sparse else (result,)
    elif isinstance(result, list | tuple):
        for part in result:
            yield from _tensors(part)


def queue(tensor: Tensor) -> object:
    """Where this thread's work on `tensor` is queued. One call can wait for only one such place on a GPU."""
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else tensor.device


def usual(kind: str) -> torch.device:
    """The device of this `kind` for a rank that stands in, which may happen on any thread."""
    return torch.device(kind, _last) if kind == "cuda" and _last is not None else torch.device(kind)
