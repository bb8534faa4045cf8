"""The base class of rondel's datasets, through which the loader reads whole batches."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch.utils.data import Dataset, default_collate

Transform = Callable[[Any], Any]


class FileDataset(Dataset[Any], ABC):
    """A dataset that reads a batch at a time. The private methods trust their int64 indices."""

    def __init__(self, transform: Transform | None) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of one item, not {transform!r}.")
        self.transform = transform

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _items(self, indices: np.ndarray) -> Iterable[Any]:
        """The items before their transform."""

    @abstractmethod
    def _batch(self, indices: np.ndarray) -> Any:
        """The same as `_collate(_items(indices))`, with less work."""

    @abstractmethod
    def _sample_bytes(self) -> int:
        """About how much of the files one item takes."""

    @abstractmethod
    def _advise(self, start: int, stop: int, advice: int) -> None:
        """Give the kernel a piece of madvise's advice on the stored bytes of the items in `[start, stop)`."""

    def _collate(self, items: list[Any]) -> Any:
        return default_collate(items)

    def _transform_item(self, item: Any) -> Any:
        return item if self.transform is None else self.transform(item)

    def __getitem__(self, index: int) -> Any:
        index, length = operator.index(index), len(self)
        if not -length <= index < length:
            raise IndexError(f"Index {index} is outside a dataset of {length} items.")
        (item,) = self._items(np.array([index % length]))
        return self._transform_item(item)


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)
