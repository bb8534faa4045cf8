"""Sums between two ranks, whose float32 values are packed on a slow link. That changes no bit."""

import contextlib
import math
import subprocess
import sys

import pytest
import torch

import horovod.torch as hvd
import link_bytes
from rondel import _core
from rondel.runtime import job


@contextlib.contextmanager
def link_that_seems(slow):
    hvd.allreduce(torch.ones(100))  # makes the link
    channel = job.current.routes.find((0, 1), torch.device("cpu"))._channel
    real, channel.excess = channel.excess, [math.inf if slow else -math.inf]
    try:
        yield
    finally:
        channel.excess = real


def bytes_sent():
    hvd.barrier()
    return link_bytes.sent()


@pytest.mark.parametrize("packing", [(), (1,), (0, 1)])
def test_an_allreduce_gives_the_bits_of_a_plain_sum_whichever_rank_packs(ranks, packing):
    def body():
        torch.manual_seed(0)
        with link_that_seems(slow=hvd.rank() in packing):
            for counts in [8192], [1_500_001], [0, 3, 65_535, 65_536, 262_145], [60_000] * 23:
                values = [torch.randn(2, count).relu() * torch.randn(count).mul(4).exp() for count in counts]
                sums = hvd.grouped_allreduce_([each[hvd.rank()].clone() for each in values], op=hvd.Sum)
                assert all(map(torch.equal, sums, [each[0] + each[1] for each in values]))

    ranks(2, "hosts").run(body)


@pytest.mark.parametrize("slow", [False, True])
def test_buckets_of_a_backward_pass_are_packed_too(ranks, slow):
    def body():
        torch.manual_seed(0)
        params = [torch.zeros(count, requires_grad=True) for count in (3, 700_001, 300_000, 5)]
        optimizer, values = hvd.DistributedOptimizer(torch.optim.SGD(params)), torch.randn(2, 1_000_009)
        with link_that_seems(slow):
            before = bytes_sent()
            (torch.cat(params) * values[hvd.rank()].relu()).sum().backward()
            optimizer.step()
            assert torch.equal(torch.cat([param.grad for param in params]), values.relu().mean(0))
            return (bytes_sent() - before) / values[0].nbytes

    assert ranks(2, "hosts").run(body) == pytest.approx([0.5 if slow else 1] * 2, rel=0.1)


def test_ranks_find_out_that_a_link_is_slow(ranks):
    def body():
        device, tensor = ["dev", job.current.info.interface, "root"], torch.zeros(50_000)
        rule = ["tbf", "rate", "100mbit", "burst", "32kb", "latency", "100ms"]
        if subprocess.run(["tc", "qdisc", "add", *device, *rule], check=False).returncode:
            return None
        try:
            for _ in range(20):
                hvd.allreduce(torch.randn(100_000))
            before = bytes_sent()
            hvd.allreduce(tensor)
            return (bytes_sent() - before) / tensor.nbytes
        finally:
            subprocess.run(["tc", "qdisc", "del", *device], check=True)

    if None in (shares := ranks(2, "hosts").run(body)):
        pytest.skip("this kernel cannot shape a link")
    assert max(shares) < 0.3


def test_two_ranks_train_if_only_one_has_the_native_core(tmp_path):
    (script := tmp_path / "train.py").write_text("""
import os, sys
if os.environ["HOROVOD_RANK"] == "1":
    sys.modules["rondel._core"] = None
import torch, horovod.torch as hvd
hvd.init()
params = [torch.zeros(count, requires_grad=True) for count in (3, 700_001, 100_000, 5)]
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(params, 1))
(torch.cat(params) * hvd.rank()).sum().backward()
optimizer.step()
assert (torch.cat(params) == -0.5).all() and (hvd.allreduce(torch.ones(1000)) == 1).all()
""")
    command = [sys.executable, "-m", "rondel", "run", "-np", "2", sys.executable, script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0 and "rank 1: the native core is missing" in done.stderr, done.stderr


@pytest.mark.parametrize("count", [1, 127, 128, 129, 100_003])
def test_packing_keeps_every_bit_and_stays_in_its_room(count):
    dice = torch.Generator().manual_seed(count)
    normal = torch.randn(count, generator=dice)
    any_bits = torch.randint(-(2**31), 2**31, (count,), generator=dice).int().view(torch.float32)
    odd = torch.tensor([0.0, -0.0, 1e-45, 1e-38, torch.inf, torch.nan, -3e38, 1])
    for values, share in [
        (normal, 0.885),
        (normal.relu(), 0.51),
        (any_bits, 1.13),
        (odd.repeat(count), 1.13),
    ]:
        values, room = values[:count], _core.lossless_capacity(count)
        packed, back = torch.full((room + 8,), 7, dtype=torch.uint8), torch.full((count + 1,), 7.0)
        size = _core.lossless_pack(values.data_ptr(), count, packed.data_ptr())
        assert size <= share * values.nbytes + 200 and (packed[room:] == 7).all()
        packed[size:] = 255
        _core.lossless_unpack(packed.data_ptr(), count, back.data_ptr())
        assert torch.equal(back[:-1].view(torch.int32), values.view(torch.int32)) and back[-1] == 7
