"""What crosses the network, counted and not timed."""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist

import horovod.torch as hvd
import link_bytes


def test_gloos_socket_thread_yields_to_training_and_the_script_keeps_its_priority(ranks):
    def body():
        hvd.allreduce(torch.ones(100))
        policies = []
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError):  # it has just ended
                policies.append(os.sched_getscheduler(int(thread)))
        return os.SCHED_BATCH in policies, os.sched_getscheduler(0)

    assert ranks(2, "hosts").run(body) == [(True, os.sched_getscheduler(0))] * 2


@pytest.mark.parametrize(
    ("size", "dtype", "share"),
    [
        (4, "float32", 1),
        (2, "float16", 1),
        (4, "float16", 1.5),
        (2, "int32", 1),
        (4, "int32", 1),
        (4, "int8", 1),
    ],
)
def test_an_allreduce_leaves_each_host_once(ranks, size, dtype, share):
    def body():
        tensor, before = torch.ones(5_000_000, dtype=getattr(torch, dtype)), link_bytes.sent()
        hvd.allreduce_(tensor, op=hvd.Sum)
        hvd.barrier()
        assert (tensor == size).all()
        return (link_bytes.sent() - before) / tensor.nbytes

    assert ranks(size, "hosts").run(body) == pytest.approx([share] * size, rel=0.1)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("compression", ["fp16", "bf16"])
def test_16_bit_compression_halves_the_bytes_however_many_ranks_a_host_has(ranks, size, compression):
    def body():
        params = [torch.zeros(count, requires_grad=True) for count in (3, 700_001, 1_300_000, 5)]
        chosen, before = getattr(hvd.Compression, compression), link_bytes.sent()
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(params), None, chosen)
        values = torch.arange(2_000_009) % 8 * 4096.0  # so that a host's sum is too large for float16
        own = values + 4096 * hvd.rank()
        (torch.cat(params) * own).sum().backward()
        optimizer.step()
        for got in torch.cat([param.grad for param in params]), hvd.allreduce(own, compression=chosen):
            assert torch.equal(got, values + 2048 * (size - 1))
        hvd.barrier()
        return (link_bytes.sent() - before) / (2 * values.nbytes)

    assert ranks(size, "hosts").run(body) == pytest.approx([0.5] * size, rel=0.1)


def test_a_reduce_between_two_hosts_travels_one_way(ranks):
    def body():
        import rondel.backend  # noqa: F401

        dist.init_process_group("rondel")
        tensor, before = torch.ones(1_000_000), link_bytes.sent()
        dist.reduce(tensor, 1)
        dist.barrier()
        dist.destroy_process_group()
        return (link_bytes.sent() - before) / tensor.nbytes

    assert ranks(2, "hosts").run(body) == pytest.approx([1, 0], abs=0.1)
