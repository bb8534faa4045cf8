"""The checkpoint file. Reading one runs no code from it.

    8 bytes   "RONDELCK"
    4 bytes   the format's version; numbers are little-endian
    8 bytes   the length of the header
    header    JSON: commit, random, and for each value of the state its tree and its tensors' layouts
    data      the tensors' bytes, in the header's order
    4 bytes   CRC-32 of all that comes before

Every version begins and ends like this, so that a newer file can be told from a damaged one.
"""

import json
import math
import os
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from rondel.elastic.snapshot import DTYPES, Snapshot
from rondel.runtime.layouts import dtype_name
from rondel.transport.packing import raw

VERSION = 1
_MAGIC = b"RONDELCK"
_START = struct.Struct("<8sIQ")
_END = struct.Struct("<I")
_CHUNK_BYTES = 1 << 20  # stays in the cache between the checksum and the write


class CheckpointError(RuntimeError):
    """A checkpoint could not be written or read. Earlier ones are unharmed."""


class CorruptCheckpoint(CheckpointError):
    """The file is not whole, so the one before it may be tried."""


@torch.inference_mode(False)
def _empty(dtype: str, shape: list[int], stride: list[int]) -> Tensor:
    return torch.empty(math.prod(shape), dtype=DTYPES[dtype], device="cpu").as_strided(shape, stride)


@dataclass
class Checkpoint:
    commit: int
    values: dict[str, Snapshot]
    random: list[Any]  # the state of the random generators, by rank

    def header(self) -> dict[str, Any]:
        values = {
            name: {"tree": each.tree, "tensors": [*map(_layout, each.tensors)]}
            | ({"sharded": each.placements} if each.sharded else {})
            for name, each in self.values.items()
        }
        return {"commit": self.commit, "values": values, "random": self.random}

    def snapshots(self) -> dict[str, Snapshot]:
        return self.values

    def take_values(self, to_device: bool = True) -> dict[str, Any]:
        """This uses the checkpoint up."""
        return {name: each.value(share=True, to_device=to_device) for name, each in self.values.items()}

    def data(self) -> list[Tensor]:
        """The memory of each tensor, as bytes."""
        return [raw(tensor) for snapshot in self.values.values() for tensor in snapshot.tensors]


def _layout(tensor: Tensor) -> list[Any]:
    return [dtype_name(tensor.dtype), tensor.shape, tensor.stride()]


def from_header(header: dict[str, Any], make: Callable[..., Tensor] = _empty) -> Checkpoint:
    """`make` gives the tensor for each layout. By default the data is still to be filled in."""
    values = {
        name: Snapshot(value["tree"], [make(*layout) for layout in value["tensors"]], value.get("sharded"))
        for name, value in header["values"].items()
    }
    return Checkpoint(int(header["commit"]), values, list(header["random"]))


def write(file: BinaryIO, checkpoint: Checkpoint) -> None:
    header = json.dumps(checkpoint.header()).encode()
    start = _START.pack(_MAGIC, VERSION, len(header)) + header
    file.write(start)
    checksum = zlib.crc32(start)
    for tensor in checkpoint.data():
        data = tensor.cpu().numpy().data
        for at in range(0, len(data), _CHUNK_BYTES):
            checksum = zlib.crc32(chunk := data[at : at + _CHUNK_BYTES], checksum)
            file.write(chunk)
    file.write(_END.pack(checksum))


def write_new(path: Path, checkpoint: Checkpoint) -> None:
    """Returns once the file is on the disk."""
    with path.open("xb", buffering=1 << 18) as file:
        write(file, checkpoint)
        file.flush()
        os.fsync(file.fileno())


def _checksum_matches(file: BinaryIO) -> bool:
    left, checksum = os.fstat(file.fileno()).st_size - _END.size, 0
    if left < _START.size:
        return False
    while chunk := file.read(min(left, _CHUNK_BYTES)):
        left, checksum = left - len(chunk), zlib.crc32(chunk, checksum)
    return file.read() == _END.pack(checksum)


def _read_tensor(file: Any, dtype: str, shape: list[int], stride: list[int]) -> Tensor:
    if math.prod(shape) * DTYPES[dtype].itemsize > os.fstat(file.fileno()).st_size - file.tell():
        raise ValueError("a tensor is larger than the file")
    tensor = _empty(dtype, shape, stride)
    file.readinto(raw(tensor).numpy().data)
    return tensor


def read(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        if not _MAGIC.startswith(os.pread(file.fileno(), len(_MAGIC), 0)):
            raise CorruptCheckpoint(f"{path} is damaged, or is not a checkpoint of rondel.")
        if not _checksum_matches(file):
            raise CorruptCheckpoint(f"{path} is damaged: its checksum is wrong.")
        file.seek(0)
        _, version, length = _START.unpack(file.read(_START.size))
        if version > VERSION:
            raise CheckpointError(
                f"{path} has format {version}, and this rondel reads {VERSION}. Upgrade it."
            )
        try:
            return from_header(json.loads(file.read(length)), partial(_read_tensor, file))
        except (ValueError, LookupError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
            raise CorruptCheckpoint(f"{path} is not a checkpoint: {error!r}.") from None
