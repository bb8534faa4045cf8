"""The timed collectives: fresh values for each call, and the result that it must give."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from rondel.bench.timing import Timer, WrongResult

Bind = Callable[[Tensor, Tensor], Callable[[], object]]  # binds a collective to its source and target

_SPLIT = ("allgather", "reducescatter", "alltoall")
_BATCH_BYTES, _ROUND_BYTES = 1 << 20, 48 << 20


def partner(rank: int, ranks: int) -> int:
    """The lower half of the ranks sends to the upper half. An odd one out gets itself."""
    half = ranks // 2
    return rank if rank == 2 * half else (rank + half) % (2 * half)


def aligned_size(kind: str, size: int, ranks: int) -> int:
    """Rounded to whole elements, and to equal parts for a collective that splits its array."""
    step = 4 * (ranks if kind in _SPLIT else 1)
    return max(1, size // step) * step


class Workload:
    """float32 arrays of an aligned size. Small ones are timed in batches, with an array for each call."""

    def __init__(self, kind: str, size: int, rank: int, ranks: int, device: str = "cpu") -> None:
        self.kind, self._rank, self._ranks = kind, rank, ranks
        self.size, self._batch = size, max(1, min(32, _BATCH_BYTES // size))
        parts = ranks if kind in _SPLIT else 1
        # Small whole numbers, so that any order of summing gives the same bits.
        self._pattern = torch.arange(self._batch * size // 4, dtype=torch.int32).remainder_(251).float()
        self._pattern = self._pattern.view(self._batch, parts, -1).to(device)
        self._finish = torch.cuda.synchronize if device == "cuda" else lambda: None
        self._targets = self._sources = torch.zeros_like(self._pattern)
        if kind == "allgather":
            self._sources = self._targets[:, rank : rank + 1]
        elif kind in _SPLIT:
            self._targets = torch.zeros_like(self._pattern[:, : 1 if kind == "reducescatter" else parts])
        self._scratch, self._offset = torch.empty_like(self._targets), 0

    def _refresh(self) -> None:
        self._offset = self._offset % 1000 + 1
        torch.add(self._pattern[:, : self._sources.shape[1]], self._rank + self._offset, out=self._sources)

    def _expected(self) -> Tensor:
        kind, rank, ranks, offset, pattern = self.kind, self._rank, self._ranks, self._offset, self._pattern
        if kind in _SPLIT:
            pattern = pattern[:, 0 if kind == "allgather" else rank, None]
        offsets = torch.arange(offset, offset + ranks, dtype=torch.float32, device=pattern.device)[:, None]
        if kind in ("allreduce", "reducescatter"):
            return torch.add(offsets.sum(), pattern, alpha=ranks, out=self._scratch)
        if kind not in _SPLIT:
            offsets = offsets[0 if kind == "broadcast" else min(rank, partner(rank, ranks))]
        return torch.add(offsets, pattern, out=self._scratch)

    def timer(self, name: str, bind: Bind, barrier: Callable[[], object]) -> Timer:
        calls = [bind(self._sources[i].view(-1), self._targets[i].view(-1)) for i in range(self._batch)]
        samples = max(1, min(6, _ROUND_BYTES // self.size))

        def sample() -> float:
            self._refresh()
            self._finish()
            barrier()
            barrier()  # a rank that fell asleep in the first has woken by now
            start = time.perf_counter()
            for call in calls:
                call()
            self._finish()
            seconds = (time.perf_counter() - start) / len(calls)
            barrier()  # so that no check takes memory bandwidth from a rank that is still timed
            if not torch.equal(self._targets.view(torch.int32), self._expected().view(torch.int32)):
                raise WrongResult(f"{name} gave rank {self._rank} a wrong {self.kind} of {self.size} bytes.")
            return seconds

        def take() -> list[float]:
            if samples > 1:  # warm up, unless the size is too large for that to matter
                sample()
            return [sample() for _ in range(samples)]

        return take
