"""A checksum of samples or of a sampler's keys, which is the same in every process."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from google_crc32c import extend


def checksum(value: Any, crc: int = 0, depth: int = 8) -> int:
    """A pickle would not do: that of a tensor holds its address, and a set's order depends on the process."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized:
        value = value.detach().cpu().resolve_conj().flatten().contiguous().view(torch.uint8).numpy()
    elif hasattr(value, "__array_interface__") or hasattr(value, "__array__"):  # a Pillow image, for one
        value = np.asarray(value)
    if isinstance(value, np.ndarray):
        value = value.tolist() if value.dtype.hasobject else value.tobytes()
    if isinstance(value, bytes | bytearray):
        return extend(crc, bytes(value))
    if value is None or isinstance(value, str | int | float | PurePath):
        return extend(crc, f"{value!a},".encode())
    if isinstance(value, Mapping):
        parts: Any = value.items()
    elif isinstance(value, list | tuple):
        parts = value
    else:
        parts = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
        parts += getattr(value, "__dict__", {}).values()
    for part in parts if depth else ():
        crc = checksum(part, crc, depth - 1)
    return crc
