"""What crosses the network, counted and not timed."""

import contextlib
import itertools
import marshal
import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import horovod.torch as hvd
from rondel.runtime import events, hub, job
from rondel.torch import overlap


@contextlib.contextmanager
def control_messages(peer):
    """Rank 0's messages with `peer`: True for one that has calls, False for one that only says "blocked"."""
    own, found = job.current.engine.log.hub, []

    def count(other, message):
        if other == peer:
            found.append(
                any(events.decode(entry).kind in events.CALLS for _, entry in marshal.loads(message))
            )

    if hvd.rank() == 0:
        own._count = count
    yield found
    if hvd.rank() == 0:
        del own._count


def test_a_host_sends_one_control_message_and_gets_one_whatever_its_ranks_and_tensors(ranks):
    def body(tensors):
        hvd.grouped_allreduce_([torch.ones(1) for _ in range(tensors)])
        with control_messages(job.current.info.hosts[1][0]) as found:
            for step in range(10):
                time.sleep(0.01 * (step % hvd.size() == hvd.rank()))  # the others log that they are blocked
                hvd.grouped_allreduce_([torch.ones(1) for _ in range(tensors)])
        return found

    for size, tensors in itertools.product((3, 4), (1, 300)):
        found = ranks(size, "hosts").run(body, tensors)[0]
        assert found.count(True) == pytest.approx(20, abs=1)  # the other host may be one message ahead
        assert found.count(False) <= 10 + 1


def test_a_step_of_a_small_model_takes_two_agreements(ranks):
    def body():
        before, overlap._LEAST_BYTES = overlap._LEAST_BYTES, 1 << 20
        params = [torch.zeros(2, requires_grad=True) for _ in range(20)]
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(params, 1))
        with contextlib.ExitStack() as stack:
            for step in range(11):
                optimizer.zero_grad()
                (torch.cat(params) * hvd.rank()).sum().backward()
                optimizer.step()
                if step == 0:
                    found = stack.enter_context(control_messages(1))
        overlap._LEAST_BYTES = before
        return found, torch.cat(params).unique().tolist()

    (found, weights), _ = ranks(2, "hosts").run(body)
    assert found.count(True) == pytest.approx(10 * 2 * 2, abs=1) and weights == [-5.5]
    assert found.count(False) <= 10 * 2 + 1


def test_no_call_waits_for_the_hubs_timer(ranks):
    def body():
        import rondel.backend  # noqa: F401

        dist.init_process_group("rondel")
        before, hub.HOLD_SECONDS, rank, got = hub.HOLD_SECONDS, 600, hvd.rank(), torch.zeros(1)
        for receiver in (0, 3):  # on the sender's host and on the other
            sources = {dist.recv(got) for _ in range(3)} if rank == receiver else dist.send(got, receiver)
            assert rank != receiver or sources == {0, 1, 2, 3} - {rank}
        totals = [hvd.allreduce(torch.ones(1), op=hvd.Sum).item() for _ in range(rank + 1)]
        hvd.join()
        totals.append(hvd.allreduce(torch.ones(1), op=hvd.Sum).item())
        dist.destroy_process_group()
        hub.HOLD_SECONDS = before
        return totals

    assert ranks(4, "hosts").run(body)[3] == [4, 3, 2, 1, 4]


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
