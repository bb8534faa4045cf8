"""Splits a dataset, and maps the indices of torch's Subset to the dataset under it."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from rondel.data.dataset import whole_number
from rondel.data.frames import FrameDataset
from rondel.data.order import keys, permute


class _Part(Sequence[int]):
    """A slice of a shuffled `range(length)`, computed on demand."""

    def __init__(self, stretch: range, length: int, seed: int) -> None:
        self.stretch, self.length, self.keys = stretch, length, keys(seed, "split")

    def __len__(self) -> int:
        return len(self.stretch)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[each] for each in range(len(self))[place]]
        return int(permute(self.stretch[operator.index(place)], self.length, self.keys))

    def take(self, places: np.ndarray) -> np.ndarray:
        return permute(places + self.stretch.start, self.length, self.keys)


def unwrap(dataset: Any) -> tuple[Any, list[Any]]:
    """Return the dataset under any number of plain Subsets, and those Subsets, outermost first."""
    subsets = []
    while type(dataset) is Subset:
        subsets.append(dataset)
        dataset = dataset.dataset
    return dataset, subsets


def is_fixed(subset: Any) -> bool:
    """Whether its indices cannot be changed in place."""
    return isinstance(subset.indices, _Part | range)


def resolve(subsets: list[Any], indices: np.ndarray) -> np.ndarray:
    """Turn indices of the outermost Subset into indices of the dataset under them all."""
    for subset in subsets:
        chosen, length = subset.indices, len(subset.dataset)
        if isinstance(chosen, _Part):
            indices = chosen.take(indices)
        elif isinstance(chosen, np.ndarray | torch.Tensor):
            indices = np.asarray(chosen)[indices].astype(np.int64)
        else:
            indices = np.array([operator.index(chosen[index]) for index in indices.tolist()], np.int64)
        if len(outside := indices[(indices < -length) | (indices >= length)]):
            raise IndexError(f"A Subset holds the index {outside[0]}, outside its dataset of {length} items.")
        indices = np.where(indices < 0, indices + length, indices)
    return indices


def split(dataset: Any, validation: float = 0.1, *, seed: int = 0) -> tuple[Subset[Any], Subset[Any]]:
    """Return (training, validation) Subsets, which depend on nothing but the dataset's length and the seed.

    `validation` is a share between 0 and 1. Of a FrameDataset it is a share of the videos, and the clips of
    one video all go to one side.
    """
    if not 0 < validation < 1:
        raise ValueError(f"validation is a share between 0 and 1, such as 0.1, not {validation!r}.")
    seed = whole_number("seed", seed, 0)
    inner, subsets = unwrap(dataset)
    length, by_video = len(dataset), isinstance(inner, FrameDataset)
    if by_video:
        names, videos = np.unique(inner._videos_of(resolve(subsets, np.arange(length))), return_inverse=True)
        length = len(names)
    if length < 2:
        raise ValueError(f"A split needs 2 {'videos' if by_video else 'items'} or more, not {length}.")
    held = min(max(round(length * validation), 1), length - 1)
    parts: list[Any] = [_Part(stretch, length, seed) for stretch in (range(held, length), range(held))]
    if by_video:
        parts = [np.flatnonzero(np.isin(videos, part.take(np.arange(len(part))))) for part in parts]
    return Subset(dataset, parts[0]), Subset(dataset, parts[1])
