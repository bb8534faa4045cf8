"""Pictures in a folder for each class."""

import os
from collections.abc import Iterator

import numpy as np
import torch

from rondel.data import images
from rondel.data.dataset import Transform
from rondel.data.files import IGNORED_PREFIXES, DataError, Path, some
from rondel.data.picture_files import Names, PictureFiles, read_pictures
from rondel.text.messages import say_once

_SUFFIXES = (*images.SUFFIXES, ".ppm", ".pgm", ".tif", ".tiff")


def _pictures(root: str, name: str) -> Iterator[str]:
    """The paths from `root` of the pictures under its folder `name`, in torchvision's order."""

    def fail(error: OSError) -> None:
        raise error

    found = {}
    for folder, folders, files in os.walk(os.path.join(root, name), onerror=fail, followlinks=True):
        folders[:] = (each for each in folders if not each.startswith(IGNORED_PREFIXES))
        for link in filter(os.path.islink, (os.path.join(folder, each) for each in folders)):
            if f"{os.path.realpath(folder)}/".startswith(f"{os.path.realpath(link)}/"):
                raise DataError(f"{link} links to a folder that holds it. Remove the link.")
        found[os.path.relpath(folder, root)] = files
    for folder in sorted(found):
        for file in sorted(found[folder]):
            if file.lower().endswith(_SUFFIXES) and not file.startswith("."):
                yield f"{folder}/{file}"


class ImageDataset(PictureFiles):
    """The pictures under `root/class/`, with the labels and in the order of torchvision's ImageFolder.

    An item is a uint8 RGB tensor of shape 3 x H x W, and the place of its class in `classes`.
    `transform` takes the picture alone and returns what stands in its place.
    """

    def __init__(self, root: Path, transform: Transform | None = None) -> None:
        images.codecs()
        super().__init__(transform)
        self._root = root = os.path.abspath(os.path.expanduser(root))
        with os.scandir(root) as entries:
            folders = sorted(entry.name for entry in entries if entry.is_dir())
        self.classes = [name for name in folders if not name.startswith(IGNORED_PREFIXES)]
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        names, counts = bytearray(), []
        for name in self.classes:
            found = [*_pictures(root, name), ""]
            names += os.fsencode("\0".join(found))
            counts.append(len(found) - 1)
        if not names:
            raise DataError(f"No picture in {root}, laid out as class/1.jpg.")
        if empty := [name for name, count in zip(self.classes, counts, strict=True) if not count]:
            say_once(f"folders of {root} that hold no picture still count as classes: {some(empty)}")
        if hidden := [name for name in folders if name not in self.class_to_idx]:
            say_once(f"hidden folders of {root} are no classes; torchvision counts them: {some(hidden)}")
        self._names, self._labels = Names(names), np.repeat(np.arange(len(counts)), counts)

    @property
    def targets(self) -> np.ndarray:
        """The label of each picture, read-only."""
        view = self._labels.view()
        view.flags.writeable = False
        return view

    def __len__(self) -> int:
        return len(self._labels)

    def _paths(self, indices: np.ndarray) -> list[str]:
        return [f"{self._root}/{self._names[index]}" for index in indices.tolist()]

    def _batch(self, indices: np.ndarray) -> list[torch.Tensor]:
        return [read_pictures(self._paths(indices), 1, "pictures"), torch.from_numpy(self._labels[indices])]
