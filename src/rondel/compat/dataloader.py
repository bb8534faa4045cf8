"""The private parts of torch.utils.data that rondel.data uses. Seen in torch 2.8.0, 2.13.0 and 2.14.1."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data._utils import worker

# The docs of default_collate name this table as the way to batch a type of one's own.
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.data._utils.pin_memory import pin_memory as pin_batch

__all__ = ["default_collate_fn_map", "hugging_face_split", "pin_batch", "worker_info"]


def hugging_face_split(stream: Any) -> bool | None:
    """Whether `split_dataset_by_node` made it, which leaves no public trace. Seen in datasets 5.2.0."""
    return stream._distributed is not None if hasattr(stream, "_distributed") else None


@contextmanager
def worker_info(info: Any) -> Iterator[None]:
    """Sets what `get_worker_info()` returns. Nothing else tells a dataset which worker it is in."""
    before, worker._worker_info = worker._worker_info, info
    try:
        yield
    finally:
        worker._worker_info = before
