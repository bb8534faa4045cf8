"""The ranks that must adopt one choice: a rondel job, a torch.distributed group, or this process alone."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from rondel import settings
from rondel.bootstrap import placement
from rondel.errors import brief
from rondel.text.messages import say_once

_Result = TypeVar("_Result")


def _gather_on_torch(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class RankGroup:
    """`gather` takes small, plain values, and gives every rank's in rank order."""

    def __init__(self) -> None:
        place = placement.find()
        self.rank = 0
        self.gather: Callable[[Any], list[Any]] = lambda value: [value]
        if settings.elastic():  # a worker that joins later would find nobody here
            return
        if placement.joined and place.size > 1:
            self.rank, self.gather = place.rank, placement.gather
        elif dist.is_available() and dist.is_initialized():
            self.rank, self.gather = dist.get_rank(), _gather_on_torch
        elif place.size > 1:
            say_once(
                "each rank tunes for itself. For one choice on all ranks, call rondel.cpu.optimize after "
                "hvd.init() or init_process_group()."
            )

    def run_on_all(self, work: Callable[[], _Result]) -> _Result:
        """If the work raises on any rank, this raises on all."""
        try:
            result = work()
        except Exception as error:
            self.gather(brief(error))
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure:
                raise RuntimeError(f"rondel.cpu.optimize failed on rank {rank}: {failure}")
        return result
