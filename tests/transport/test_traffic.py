"""What crosses the network, counted and not timed."""

import contextlib
import os
from pathlib import Path

import pytest
import torch

import horovod.torch as hvd
from rondel.runtime import engine, hub, job
from rondel.torch import overlap


def test_a_host_sends_one_control_message_and_gets_one_whatever_its_ranks_and_tensors(ranks):
    def body():
        # A rank that waits for long says so, and how often that happens depends on the machine's load.
        before = engine.PATIENCE, hub.HOLD_SECONDS
        engine.PATIENCE = hub.HOLD_SECONDS = 30
        own, other, counts = job.current.engine.log.hub, job.current.info.hosts[1][0], []
        for tensors in (1, 1, 300):
            hvd.grouped_allreduce_([torch.ones(1) for _ in range(tensors)])
            start = own.messages[other] if own else 0
            for _ in range(10):
                hvd.grouped_allreduce_([torch.ones(1) for _ in range(tensors)])
            counts.append(own.messages[other] - start if own else None)
        engine.PATIENCE, hub.HOLD_SECONDS = before
        return counts[1:]

    for size in (3, 4):  # the other host may be one message ahead
        assert ranks(size, "hosts").run(body)[0] == pytest.approx([20, 20], abs=1)


def test_a_step_of_a_small_model_takes_two_agreements(ranks):
    def body():
        before = engine.PATIENCE, hub.HOLD_SECONDS, overlap._LEAST_BYTES
        engine.PATIENCE, hub.HOLD_SECONDS, overlap._LEAST_BYTES = 30, 30, 1 << 20
        params = [torch.zeros(2, requires_grad=True) for _ in range(20)]
        optimizer, own = hvd.DistributedOptimizer(torch.optim.SGD(params, 1)), job.current.engine.log.hub
        counts = []
        for _ in range(11):
            optimizer.zero_grad()
            (torch.cat(params) * hvd.rank()).sum().backward()
            optimizer.step()
            counts.append(own.messages[1] if hvd.rank() == 0 else 0)
        engine.PATIENCE, hub.HOLD_SECONDS, overlap._LEAST_BYTES = before
        return counts[-1] - counts[0], torch.cat(params).unique().tolist()

    (messages, weights), _ = ranks(2, "hosts").run(body)
    assert messages == pytest.approx(10 * 2 * 2, abs=1) and weights == [-5.5]


def test_gloos_socket_thread_yields_to_training_and_the_script_keeps_its_priority(ranks):
    def body():
        hvd.allreduce(torch.ones(1))
        policies = []
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError):  # it has just ended
                policies.append(os.sched_getscheduler(int(thread)))
        return os.SCHED_BATCH in policies, os.sched_getscheduler(0)

    assert ranks(2, "hosts").run(body) == [(True, os.sched_getscheduler(0))] * 2


@pytest.mark.parametrize(
    ("size", "dtype", "share"), [(4, "float32", 1), (2, "float16", 1), (4, "float16", 1.5)]
)
def test_an_allreduce_leaves_each_host_once(ranks, size, dtype, share):
    def body():
        counter = Path("/sys/class/net", job.current.info.interface, "statistics/tx_bytes")
        tensor, before = torch.ones(5_000_000, dtype=getattr(torch, dtype)), int(counter.read_text())
        hvd.allreduce_(tensor, op=hvd.Sum)
        hvd.barrier()
        assert (tensor == size).all()
        return (int(counter.read_text()) - before) / tensor.nbytes

    assert ranks(size, "hosts").run(body) == pytest.approx([share] * size, rel=0.1)
