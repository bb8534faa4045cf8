"""Pins each batch in a thread, while the training step of the batch before it runs."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

import torch

from rondel.compat.dataloader import pin_batch
from rondel.data.options import Batches


def _prepare(device: int) -> None:
    torch.accelerator.set_device_index(device)  # or this thread would make a context on GPU 0
    torch.set_num_threads(1)


def pinned(batches: Batches) -> Batches:
    """The batches are still read by the calling thread, since reading may use its random generators."""
    device = torch.accelerator.current_device_index()
    with closing(batches), ThreadPoolExecutor(1, "rondel-pin", _prepare, (device,)) as thread:

        def pin(batch: Any, *place: Any) -> tuple[Any, ...]:
            return pin_batch(batch), *place

        def start_next() -> Future[Any] | None:
            try:
                return thread.submit(pin, *next(batches))
            except StopIteration:
                return None
            except Exception as error:  # it belongs to its own batch
                failed: Future[Any] = Future()
                failed.set_exception(error)
                return failed

        # Nothing is read beyond the first batch, which may be all that one rank alone looks at.
        if not (current := start_next()):
            return
        yield current.result()
        current = start_next()
        while current:
            following = start_next()
            yield current.result()
            current = following
