"""Shows calls in torch.profiler, under the names that torch gives those of Gloo and NCCL."""

from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch

from rondel.compat import profiler
from rondel.runtime.call import Call

_NAMES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
}


def call_event(call: Call) -> Any:
    """Spans a blocking call, or the start of an asynchronous one."""
    kind, _, tensors = call.spec
    inputs = []
    for index, (dtype, _, shape, *_) in enumerate(tensors):
        own = tuple(call.note[0][index] if size < 0 else size for size in shape)
        inputs.append(_placeholder(dtype, own))
    return profiler.event(f"rondel:{_NAMES.get(kind, kind)}", inputs)


def allreduce_event(tensors: list[torch.Tensor]) -> Any:
    """For an allreduce that is part of another call, as that of the gradients is at the end of `backward`."""
    return profiler.event("rondel:all_reduce", tensors) if profiler.enabled() else nullcontext()


def wait_event() -> Any:
    """Spans the wait for an asynchronous call."""
    return profiler.event("rondel.wait")


@lru_cache(maxsize=4096)  # making one is an event too
def _placeholder(dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    """The profiler takes shapes only from tensors."""
    return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
