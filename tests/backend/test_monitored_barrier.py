import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from rondel import DeadlockError


def test_a_late_rank_is_named_and_the_group_stays_usable(in_group, transport, tmp_path):
    def run():
        dist.monitored_barrier()
        dist.monitored_barrier(dist.new_group(backend="gloo"))
        pair = dist.new_group([1, 2])
        if dist.get_rank() == 1:
            with pytest.raises(RuntimeError, match="Rank 2 failed to pass monitoredBarrier"):
                dist.monitored_barrier(pair, timedelta(seconds=0.05))
            (tmp_path / "over").touch()
        while not (tmp_path / "over").exists():
            time.sleep(0.01)
        if dist.get_rank():
            dist.monitored_barrier(pair, timedelta(minutes=1), wait_all_ranks=True)
        dist.all_reduce(total := torch.ones(1))
        return total.item()

    assert in_group(3, transport, run) == [3] * 3


def test_a_rank_in_another_call_is_reported_as_a_deadlock(in_group):
    def run():
        with pytest.raises(DeadlockError, match="monitored_barrier"):
            dist.barrier() if dist.get_rank() == 1 else dist.monitored_barrier()
        dist.monitored_barrier()

    in_group(2, "shm", run)
