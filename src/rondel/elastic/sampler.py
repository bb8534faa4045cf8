"""A sampler that divides what is left of an epoch among the ranks that there are."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sized

import torch
from torch.utils.data import Sampler

from rondel.elastic import world

__all__ = ["ElasticSampler"]


class ElasticSampler(Sampler[int]):
    """Put it in the TorchState, call `record_batch` after each batch, and `set_epoch` after each epoch."""

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.epoch = self.processed_num = 0
        self.processed_indices: set[int] = set()
        self._random_state: torch.Tensor | None = None  # torch's, after resuming within an epoch
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self.processed_num, self._random_state = epoch, 0, None
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Count one batch of every rank as done."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        self.rank, self.num_replicas = world.rank(), world.size()
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        self.remaining_indices = order[self.processed_num :]
        self.num_samples = -(-len(self.remaining_indices) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def __iter__(self) -> Iterator[int]:
        padded = itertools.cycle(self.remaining_indices)
        self.indices = list(itertools.islice(padded, self.rank, self.total_size, self.num_replicas))
        return self._yield(self.indices)

    def _yield(self, indices: list[int]) -> Iterator[int]:
        # Undo the DataLoader's draw of a seed, which an uninterrupted run does not make in mid-epoch.
        if self._random_state is not None:
            torch.set_rng_state(self._random_state)
            self._random_state = None
        yield from indices

    def __len__(self) -> int:
        return self.num_samples
