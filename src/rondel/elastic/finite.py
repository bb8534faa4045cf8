"""Finds the tensors of a state that hold NaN or infinity."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rondel.elastic.snapshot import Snapshot, is_dtensor
from rondel.transport.packing import raw

Place = tuple[str, int | str]  # the name of a value, and a tensor's index or key in its snapshot

_INFINITY = {
    torch.float16: 0x7C00,
    torch.bfloat16: 0x7F80,
    torch.float32: 0xFF << 23,
    torch.float64: 0x7FF << 52,
}


def _is_finite(tensor: Tensor) -> bool:
    if tensor.dtype not in _INFINITY or not tensor.numel():
        return True
    if not tensor.is_cpu:
        return bool(torch.stack([*tensor.aminmax()]).isfinite().all())
    # In NumPy, since torch would start a second pool of threads. As integers, NaNs lie above infinity.
    data, width, limit = raw(tensor).numpy(), tensor.itemsize, _INFINITY[tensor.dtype]
    sign = 1 << 8 * width - 1
    return int(data.view(f"i{width}").max()) < limit and int(data.view(f"u{width}").max()) < sign | limit


def flawed(values: Mapping[str, Snapshot]) -> set[Place]:
    found: dict[Place, Any] = {}
    for name, snapshot in values.items():
        found.update({(name, index): each for index, each in enumerate(snapshot.tensors)})
        found.update({(name, key): each for key, each in snapshot.shards.items()})
    return {
        place
        for place, each in found.items()
        if isinstance(each, Tensor) and not _is_finite(each.to_local() if is_dtensor(each) else each)
    }
