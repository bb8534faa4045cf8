"""What a commit asks of the engine. It is here, since these tests' ranks on two hosts are already up."""

import pytest

import horovod.torch as hvd
from rondel.elastic import world


@pytest.mark.parametrize("transport", ["shm", "hosts"])
def test_a_commit_gathers_from_all_ranks_that_have_not_joined(ranks, transport):
    def body():
        everyone = world.gather(-hvd.rank(), "states", (0,))
        some = None if hvd.rank() == 2 else world.gather(-hvd.rank(), "states", (0,))
        hvd.join()
        return everyone, some

    assert ranks(3, transport).run(body) == [({0: 0, 1: -1, 2: -2}, {0: 0, 1: -1}), ({}, {}), ({}, None)]
