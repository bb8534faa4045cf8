"""Clips from folders of video frames."""

import os

import numpy as np
import torch

from rondel.data import images
from rondel.data.dataset import Transform, whole_number
from rondel.data.files import DataError, Path, some, visible
from rondel.data.picture_files import Names, PictureFiles, read_pictures
from rondel.text.messages import say_once

_Names = Names  # older pickles name it here


class FrameDataset(PictureFiles):
    """Clips of consecutive frames from `root/class/video/frame.jpg`.

    An item is a uint8 RGB tensor of shape T x C x H x W, and the place of its class in `classes`.
    A clip starts every `stride` frames; by default clips touch and do not overlap.
    `transform` takes the clip alone and returns what stands in its place.
    """

    def __init__(
        self,
        root: Path,
        clip_length: int = 4,
        transform: Transform | None = None,
        *,
        stride: int | None = None,
    ) -> None:
        images.codecs()
        super().__init__(transform)
        self._length = whole_number("clip_length", clip_length, 1)
        self._stride = self._length if stride is None else whole_number("stride", stride, 1)
        self._root = root = os.path.abspath(os.path.expanduser(root))
        self.classes = visible(root, folders=True)
        videos, frames, labels, counts, short = bytearray(), bytearray(), [], [], []
        for label, name in enumerate(self.classes):
            for video in visible(os.path.join(root, name), folders=True):
                folder = os.path.join(root, name, video)
                found = [
                    each for each in visible(folder, folders=False) if each.lower().endswith(images.SUFFIXES)
                ]
                if len(found) < self._length:
                    short.append(folder)
                    continue
                videos += os.fsencode(f"{name}/{video}\0")
                frames += os.fsencode("\0".join(found) + "\0")
                labels.append(label)
                counts.append(len(found))
        if not counts:
            raise DataError(
                f"No video of {clip_length} frames or more in {root}, laid out as class/video/1.jpg."
            )
        if empty := [self.classes[label] for label in np.setdiff1d(range(len(self.classes)), labels)]:
            say_once(f"folders of {root} that hold no clip still count as classes: {some(empty)}")
        if short:
            say_once(f"skipping videos of fewer than {clip_length} frames: {some(short)}")
        self._videos, self._frames, self._labels = Names(videos), Names(frames), np.array(labels)
        self._first_frames = np.cumsum([0, *counts])
        self._first_clips = np.append(0, ((np.array(counts) - self._length) // self._stride + 1).cumsum())

    def __len__(self) -> int:
        return int(self._first_clips[-1])

    def _videos_of(self, indices: np.ndarray) -> np.ndarray:
        return self._first_clips.searchsorted(indices, "right") - 1

    def _paths(self, indices: np.ndarray) -> list[str]:
        videos = self._videos_of(indices)
        firsts = self._first_frames[videos] + (indices - self._first_clips[videos]) * self._stride
        return [
            f"{self._root}/{self._videos[video]}/{self._frames[first + step]}"
            for video, first in zip(videos.tolist(), firsts.tolist(), strict=True)
            for step in range(self._length)
        ]

    def _batch(self, indices: np.ndarray) -> list[torch.Tensor]:
        clips = read_pictures(self._paths(indices), self._length, "clips").unflatten(0, (-1, self._length))
        return [clips, torch.from_numpy(self._labels[self._videos_of(indices)])]
