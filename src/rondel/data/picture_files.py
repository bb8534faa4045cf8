"""The base of the datasets that keep a file for each picture."""

import mmap
import os
from abc import abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from rondel.data import images
from rondel.data.dataset import FileDataset
from rondel.data.files import DataError


class Names:
    """File names packed into two objects, which a forked worker reads without copy-on-write."""

    def __init__(self, joined: bytearray) -> None:
        self.joined = bytes(joined)
        self.bounds = np.append(0, np.flatnonzero(np.frombuffer(self.joined, np.uint8) == 0) + 1)

    def __getitem__(self, number: int) -> str:
        return os.fsdecode(self.joined[self.bounds[number] : self.bounds[number + 1] - 1])


def read_pictures(paths: list[str], group: int, noun: str) -> torch.Tensor:
    """N x 3 x H x W pixels. Each `group` files are one item, and messages call the items `noun`."""
    for place, path in enumerate(paths):
        with open(path, "rb", buffering=0) as file:
            pixels = images.decode(file.read(), path)
        if place == 0:
            out = np.empty((len(paths), *pixels.shape), np.uint8)
        elif pixels.shape != out.shape[1:]:
            fix = "A video needs one size." if place % group else f"Resize {noun} in a transform."
            raise DataError(f"{paths[0]} has shape {out.shape[1:]}, but {path} has {pixels.shape}. {fix}")
        out[place] = pixels
    return torch.from_numpy(out)


class PictureFiles(FileDataset):
    """An item is pixels and a label, and the transform takes the pixels alone."""

    classes: list[str]

    @abstractmethod
    def _paths(self, indices: np.ndarray) -> list[str]: ...

    def _sample_bytes(self) -> int:
        return sum(map(os.path.getsize, self._paths(np.linspace(0, len(self) - 1, 8, dtype=np.int64)))) // 8

    def _advise(self, start: int, stop: int, advice: int) -> None:
        if advice == mmap.MADV_WILLNEED:  # other advice is for mapped files
            for path in dict.fromkeys(self._paths(np.arange(start, stop))):
                with suppress(OSError), open(path, "rb", buffering=0) as file:  # its batch reports the error
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    def _items(self, indices: np.ndarray) -> Iterable[tuple[torch.Tensor, int]]:
        for alone in indices.reshape(-1, 1):
            pixels, labels = self._batch(alone)
            yield pixels[0], int(labels)

    def _transform_item(self, item: Any) -> tuple[Any, int]:
        return super()._transform_item(item[0]), item[1]
