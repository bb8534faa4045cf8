"""Runs a function on shared ranks, in a job of its own that has a switch on."""

import contextlib
import io
import os
from unittest import mock

import horovod.torch as hvd
from rondel import NumericsError


def switched(variables, function, *args, **kwargs):
    """Returns what the rank has printed or raised, and the function's result."""
    result = None
    hvd.shutdown()
    with mock.patch.dict(os.environ, variables), contextlib.redirect_stderr(io.StringIO()) as said:
        hvd.init()
        try:
            result = function(*args, **kwargs)
        except NumericsError as error:
            said.write(f"NumericsError: {error}\n")
        hvd.shutdown()
    hvd.init()
    return said.getvalue(), result


@contextlib.contextmanager
def through(door, model, optimizer):
    """The model and the optimizer as a script would wrap them for Horovod's API, or for DDP."""
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    if door == "horovod":
        yield model, hvd.DistributedOptimizer(optimizer, model.named_parameters())
        return
    dist.init_process_group("rondel")
    try:
        yield DistributedDataParallel(model), optimizer
    finally:
        dist.destroy_process_group()
