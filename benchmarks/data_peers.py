"""The datasets that users write for DataLoader, which data.py times beside rondel's."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tfrecord.torch.dataset import TFRecordDataset as PeerShard
from torch.utils.data import Dataset, IterableDataset, get_worker_info


class MappedRows(Dataset):
    """The class that users write."""

    def __init__(self, folder):
        self.arrays = [np.load(path, mmap_mode="r") for path in sorted(Path(folder).glob("*.npy"))]
        self.rows = len(self.arrays[0])

    def __len__(self):
        return self.rows * len(self.arrays)

    def __getitem__(self, index):
        return torch.from_numpy(np.array(self.arrays[index // self.rows][index % self.rows]))


class TunedRows(MappedRows):
    """The same without np.memmap's slow indexing, and with its pages mapped before the clock starts."""

    def __init__(self, folder):
        super().__init__(folder)
        self.arrays = [np.asarray(array) for array in self.arrays]
        self.touch()

    def touch(self, _worker=None):
        for array in self.arrays:
            array.ravel()[::1024].sum()

    def __getitem__(self, index):
        return torch.from_numpy(self.arrays[index // self.rows][index % self.rows].copy())


class PathList(Dataset):
    def __init__(self, count):
        self.paths = [f"/data/train/class{number % 1000}/picture{number}.jpg" for number in range(count)]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return len(self.paths[index])


class PathArray(PathList):
    """As docs/data-loader.md advises."""

    def __init__(self, count):
        super().__init__(count)
        self.paths = np.array(self.paths, np.bytes_)


class PeerRecords(IterableDataset):
    """The `tfrecord` package. Each worker streams whole shards through a small shuffle buffer."""

    def __init__(self, paths):
        self.paths = paths

    def __iter__(self):
        worker = get_worker_info()
        while True:
            for path in self.paths[worker.id :: worker.num_workers] if worker else self.paths:
                yield from PeerShard(path, None, shuffle_queue_size=256)


class PillowClips(Dataset):
    def __init__(self, root):
        videos = [sorted(map(str, video.iterdir())) for video in sorted(Path(root).glob("*/*"))]
        self.clips = [frames[at : at + 4] for frames in videos for at in range(0, len(frames), 4)]

    def __len__(self):
        return len(self.clips)

    def __getitem__(self, index):
        frames = np.stack([np.asarray(Image.open(path)) for path in self.clips[index]])
        return torch.from_numpy(frames).permute(0, 3, 1, 2), 0


class PillowPictures(Dataset):
    def __init__(self, root):
        self.paths = sorted(map(str, Path(root).glob("*/*/*")))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return with_pillow(self.paths[index]), 0


def with_pillow(file):
    """With no conversion to RGB, and no copy into channels-first order."""
    return torch.from_numpy(np.asarray(Image.open(file))).permute(2, 0, 1)


class MappedWindows(Dataset):
    def __init__(self, path, length):
        self.tokens, self.length = np.asarray(np.memmap(path, np.uint16, "r")), length
        self.tokens[::2048].sum()

    def __len__(self):
        return len(self.tokens) // self.length

    def __getitem__(self, index):
        return torch.from_numpy(self.tokens[index * self.length : (index + 1) * self.length].astype(np.int64))
