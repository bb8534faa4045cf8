import sys

import cloudpickle
import pytest


def _in_group(function, *args):
    import torch.distributed as dist

    import rondel.backend  # noqa: F401

    dist.init_process_group("rondel")
    try:
        return function(*args)
    finally:
        dist.destroy_process_group()


def _on_both(function, *args):
    import torch.distributed as dist

    return function(dist.group.WORLD, *args), function(dist.new_group(backend="gloo"), *args)


@pytest.fixture
def in_group(ranks):
    """`in_group(3, "shm", function, ...)` calls it on each rank, within a default group on rondel."""

    def run(size, transport, function, *args):
        for each in (function, *filter(callable, args)):
            cloudpickle.register_pickle_by_value(sys.modules[each.__module__])
        return ranks(size, transport).run(_in_group, function, *args)

    return run


@pytest.fixture
def like_gloo(in_group, transport):
    """Asserts that `function(group, ...)` gives each rank on rondel what it gives on torch's Gloo."""
    import torch

    def check(function, *args, size=3):
        for got, want in in_group(size, transport, _on_both, function, *args):
            assert len(want)
            torch.testing.assert_close(got, want)

    return check
