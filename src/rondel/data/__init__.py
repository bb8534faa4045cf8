"""Datasets and a loader for data-parallel training. They work under Horovod's API, DDP, or alone."""

from rondel.data.files import DataError
from rondel.data.frames import FrameDataset
from rondel.data.image_folder import ImageDataset
from rondel.data.images import decode_image
from rondel.data.loader import Loader
from rondel.data.npy import NpyDataset
from rondel.data.subsets import split
from rondel.data.tar import TarDataset
from rondel.data.tfrecord import TFRecordDataset
from rondel.data.tokens import TokenDataset

__all__ = [
    "DataError",
    "FrameDataset",
    "ImageDataset",
    "Loader",
    "NpyDataset",
    "TFRecordDataset",
    "TarDataset",
    "TokenDataset",
    "decode_image",
    "split",
]
