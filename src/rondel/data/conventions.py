"""What samplers and streams tell of themselves through the attributes that they usually have."""

import sys
from typing import Any

from rondel.compat.dataloader import hugging_face_split

_RANK_AND_SIZE = ("rank", "num_replicas"), ("rank", "world_size"), ("process_index", "num_processes")


def _inner(source: Any) -> list[Any]:
    """A sampler or stream, and the samplers that it wraps."""
    chain = [source]
    while len(chain) < 8:
        names = "sampler", "batch_sampler", "base_sampler"
        wrapped = [each for name in names if (each := getattr(chain[-1], name, None)) is not None]
        if not wrapped:
            break
        chain.append(wrapped[0])
    return chain


def declares_split(source: Any) -> bool | None:
    """Whether it gives each rank its own share, or None if it does not say."""
    if (webdataset := sys.modules.get("webdataset")) and isinstance(source, webdataset.DataPipeline):
        # Its splitter does nothing under a launcher that it does not know.
        return webdataset.utils.pytorch_worker_info()[1] > 1 and webdataset.split_by_node in source.pipeline
    if (split := hugging_face_split(source)) is not None:
        return split
    for each in _inner(source):
        for rank, size in _RANK_AND_SIZE:
            if hasattr(each, rank) and isinstance(count := getattr(each, size, None), int) and count > 1:
                return True
    return None


def counts_for_itself(sampler: Any) -> bool:
    """An ElasticSampler leaves out what has been trained on, and its `set_epoch` would forget that."""
    return any(hasattr(each, "record_batch") for each in _inner(sampler))


class EpochSetter:
    """Calls `set_epoch` on a sampler or a stream, unless the user's loop turns out to do so."""

    def __init__(self) -> None:
        self._last: int | None = 0

    def set(self, source: Any, epoch: int) -> None:
        targets = [each for each in _inner(source) if hasattr(each, "set_epoch")]
        if any(getattr(each, "epoch", self._last) not in (self._last, epoch) for each in targets):
            self._last = None
        if self._last is not None:
            for each in targets:
                each.set_epoch(epoch)
            self._last = epoch
