"""What the datasets that keep a file for each picture share: names, reading, and reading ahead."""

import mmap
import os
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
import torch

from rondel.data import images
from rondel.data.files import DataError


class Names:
    """File names packed into two objects, which a forked worker reads without copy-on-write."""

    def __init__(self, joined: bytearray) -> None:
        self.joined = bytes(joined)
        self.bounds = np.append(0, np.flatnonzero(np.frombuffer(self.joined, np.uint8) == 0) + 1)

    def __getitem__(self, number: int) -> str:
        return os.fsdecode(self.joined[self.bounds[number] : self.bounds[number + 1] - 1])


def read_pictures(paths: list[str], fix: Callable[[int], str]) -> torch.Tensor:
    """N x 3 x H x W pixels. For a picture of another size than the first, `fix(its place)` gives advice."""
    for place, path in enumerate(paths):
        with open(path, "rb", buffering=0) as file:
            pixels = images.decode(file.read(), path)
        if place == 0:
            out = np.empty((len(paths), *pixels.shape), np.uint8)
        elif pixels.shape != out.shape[1:]:
            raise DataError(
                f"{paths[0]} has shape {out.shape[1:]}, but {path} has {pixels.shape}. {fix(place)}"
            )
        out[place] = pixels
    return torch.from_numpy(out)


def mean_size(paths: list[str]) -> int:
    return sum(map(os.path.getsize, paths)) // len(paths)


def advise_files(paths: Iterable[str], advice: int) -> None:
    """These files are not mapped, so only MADV_WILLNEED means anything to them."""
    for path in paths if advice == mmap.MADV_WILLNEED else ():
        with (
            suppress(OSError),
            open(path, "rb", buffering=0) as file,
        ):  # reading the picture reports the error
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
