"""Every rule about CUDA streams and events.

A call may be performed by any thread, and later than it was made, while device and stream belong to a thread.

1. Where the call is made, an event is recorded on the current stream of each GPU in use.
2. It is performed on streams of rondel's own, which wait for those events. So it sees all that the caller had
   queued, and runs beside what the caller queues next.
3. It is done only when those streams have finished. So its result is safe on every stream, its inputs may be
   freed, and a result that a failure has cut short is never seen.
4. Results that it allocates are marked as used by the caller's stream, as if the caller had allocated them.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from rondel.compat import distributed
from rondel.compat.serialization import sparse_parts
from rondel.transport import polling
from rondel.transport.interface import Tick

_Given = TypeVar("_Given")
_last: int | None = None


@cache
def _own_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index, priority=-1)


def ordered(perform: Callable[[_Given], Any], tick: Tick) -> Callable[[_Given], Any]:
    """`perform` under these rules. Call this where the call is made, after any copying of its inputs."""
    global _last
    used = distributed.gpus_in_use()
    current = torch.cuda.current_device()
    used.sort(key=current.__eq__)  # the last stream to be entered decides the device
    callers = {index: torch.cuda.current_stream(index) for index in used}
    queued = {index: caller.record_event() for index, caller in callers.items()}
    _last = used[-1]

    def on_own_streams(given: _Given) -> Any:
        with contextlib.ExitStack() as stack:
            for index, event in queued.items():
                stack.enter_context(torch.cuda.device(index))
                stack.enter_context(torch.cuda.stream(_own_stream(index)))
                _own_stream(index).wait_event(event)
            result = perform(given)
            for index in used:
                polling.until(_own_stream(index).record_event().query, tick)
        for tensor in _tensors(result):
            if tensor.is_cuda:
                tensor.record_stream(callers[tensor.device.index])
        return result

    return on_own_streams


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
