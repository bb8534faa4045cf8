"""isend and irecv from a rank to itself, as a ring of one rank makes them. No other rank is involved."""

from collections import defaultdict, deque
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from rondel.compat.distributed import SourceRank
from rondel.errors import DeadlockError, MismatchError


class _Half(SourceRank, dist.Work):
    def __init__(self, rank: int, tensor: Tensor) -> None:
        super().__init__()
        self._rank, self.tensor, self._future = rank, tensor, Future[Any]()

    def finish(self) -> "_Half":
        self._future.set_result([self.tensor])
        return self

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self.is_completed():
            raise DeadlockError(f"rank {self._rank} waits to receive from itself. Start the isend first.")
        return True

    def is_completed(self) -> bool:
        return self._future.done()

    def get_future(self) -> Future[Any]:
        return self._future

    def source_rank(self) -> int:
        return self._rank


class Loopback:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._sent: dict[int, deque[Tensor]] = defaultdict(deque)  # by tag
        self._receives: dict[int, deque[_Half]] = defaultdict(deque)

    def send(self, tensor: Tensor, tag: int) -> dist.Work:
        if self._receives[tag]:
            self._deliver(tensor, self._receives[tag].popleft())
        else:
            self._sent[tag].append(tensor.detach().clone())
        return _Half(self._rank, tensor).finish()

    def recv(self, tensor: Tensor, tag: int) -> dist.Work:
        work = _Half(self._rank, tensor)
        if self._sent[tag]:
            self._deliver(self._sent[tag].popleft(), work)
        else:
            self._receives[tag].append(work)
        return work

    def _deliver(self, sent: Tensor, work: _Half) -> None:
        target = work.tensor
        if (sent.dtype, sent.numel()) != (target.dtype, target.numel()):
            raise MismatchError(
                f"rank {self._rank} sends itself {sent.dtype} {list(sent.shape)}, but receives into "
                f"{target.dtype} {list(target.shape)}. Give both the same type and number of elements."
            )
        with torch.no_grad():
            target.copy_(sent.reshape(target.shape))
        work.finish()
