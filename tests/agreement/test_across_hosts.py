"""Real ranks on two hosts, with the default timers. Messages are counted by the kernel."""

import itertools
import math
import os
import queue
import re
import socket
import subprocess
import time

import pytest
import torch
import torch.distributed as dist

import horovod.torch as hvd
from rondel.agreement.client import MonitorClient
from rondel.net import wire
from rondel.runtime import job
from rondel.runtime.engine import Engine
from rondel.torch import overlap


def traffic():
    """The messages and bytes so far on the busiest connection from this host's monitor to the other host."""
    ours = hvd.allgather_object(os.getpid())[-hvd.local_size() :]
    command = ["ss", "-tiHOp", "not", "dst", job.current.info.address]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    found = {}
    for line in lines:
        if "sshd" not in line and not any(f"pid={pid}," in line for pid in ours):
            counts = [
                re.findall(rf"{name}:(\d+)", line) for name in ("data_segs_\\w+", "bytes_(?:sent|received)")
            ]
            found[line.split()[3]] = torch.tensor([sum(map(int, each)) for each in counts])
    return found


def cost(call, repeats=20):
    """Messages and bytes for one call, as the last host sees them."""
    call()
    counts = []
    for count in (0, repeats):  # the first gives the cost of counting
        before = traffic()
        for _ in range(count):
            call()
        hvd.barrier()
        counts.append(
            max((value - before.get(key, 0) for key, value in traffic().items()), key=sum, default=0)
        )
    return ((counts[1] - counts[0]) / repeats).tolist() if hvd.rank() == hvd.size() - 1 else None


def test_a_host_sends_one_message_and_gets_one_whatever_its_ranks_and_tensors(ranks):
    def body(tensors):
        turns = itertools.count()

        def call():
            time.sleep(0.01 * (next(turns) % hvd.size() == hvd.rank()))  # the others wait
            hvd.grouped_allreduce_([torch.ones(1) for _ in range(tensors)])

        return cost(call)

    for size, tensors in itertools.product((3, 4), (1, 300)):
        messages, sent = ranks(size, "hosts").run(body, tensors)[-1]
        assert messages == pytest.approx(2, abs=0.6) and 40 < sent < 200


def test_a_step_of_a_small_model_takes_two_agreements(ranks):
    def body():
        before, overlap._LEAST_BYTES = overlap._LEAST_BYTES, 1 << 20
        params = [torch.zeros(2, requires_grad=True) for _ in range(20)]
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(params, 1))

        def step():
            optimizer.zero_grad()
            (torch.cat(params) * hvd.rank()).sum().backward()
            optimizer.step()

        found = cost(step)
        overlap._LEAST_BYTES = before
        return found, torch.cat(params).unique().tolist()

    (messages, _), weights = ranks(3, "hosts").run(body)[-1]
    assert messages == pytest.approx(2 * 2, abs=0.6) and weights == [-21]


def test_no_call_waits_for_a_timer(ranks):
    def body():
        from rondel.agreement import client

        dist.init_process_group("rondel")
        before, client.LONG_PATIENCE, rank, got = client.LONG_PATIENCE, 600, hvd.rank(), torch.zeros(1)
        for receiver in (0, 3):  # on the sender's host and on the other
            sources = {dist.recv(got) for _ in range(3)} if rank == receiver else dist.send(got, receiver)
            assert rank != receiver or sources == {0, 1, 2, 3} - {rank}
        totals = [hvd.allreduce(torch.ones(1), op=hvd.Sum).item() for _ in range(rank + 1)]
        hvd.join()
        totals.append(hvd.allreduce(torch.ones(1), op=hvd.Sum).item())
        dist.destroy_process_group()
        client.LONG_PATIENCE = before
        return totals

    assert ranks(4, "hosts").run(body)[3] == [4, 3, 2, 1, 4]


def numbers(rank, dtype):
    values = torch.randn(2, 4, generator=torch.Generator().manual_seed(rank), dtype=torch.float64)
    if dtype.is_floating_point:
        values[0, :2] = torch.tensor([[1, math.nan, 1], [math.inf, 1, 1]])[:, rank]
        return values.to(dtype)
    return (values * torch.iinfo(dtype).max / 16).to(dtype) + (torch.iinfo(dtype).max // 2 * (values > 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.int64])
def test_a_few_numbers_get_the_same_bits_whether_or_not_they_ride_with_the_agreement(ranks, dtype):
    def body():
        found, own = [], numbers(hvd.rank(), dtype).to(dtype)
        for op in (hvd.Sum, hvd.Average, hvd.Min, hvd.Max):
            riding = hvd.allreduce_(own.T.contiguous().T if hvd.rank() else own.clone(), op=op)
            # While another call is pending, the last rank keeps its numbers to itself.
            early = hvd.rank() == 2 and hvd.allreduce_async(torch.ones(99), name="other")
            gathered = hvd.allreduce(own, op=op)
            hvd.synchronize(early or hvd.allreduce_async(torch.ones(99), name="other"))
            large = hvd.allreduce(own.repeat(2, 1), op=op)[:2]
            found.append((riding, gathered, large))
        return found

    results = ranks(3, "hosts").run(body)
    rows = torch.stack([numbers(rank, dtype).to(dtype) for rank in range(3)])
    total = rows.double().sum(0) if dtype.is_floating_point else rows.sum(0)
    mean = total.div(3, rounding_mode=None if dtype.is_floating_point else "trunc")
    for index, want in enumerate([total, mean, rows.amin(0), rows.amax(0)]):
        first = results[0][index][0]
        torch.testing.assert_close(first, want.to(dtype), equal_nan=True)
        for riding, gathered, large in (each[index] for each in results):
            torch.testing.assert_close([riding, gathered], [first, first], rtol=0, atol=0, equal_nan=True)
            torch.testing.assert_close(large, first, equal_nan=True)


def test_calls_on_one_small_tensor_see_each_others_results(ranks):
    def body():
        time.sleep(0.05 * hvd.rank())
        tensor = torch.ones(1)
        for handle in [hvd.allreduce_async_(tensor, op=hvd.Sum) for _ in range(3)]:
            hvd.synchronize(handle)
        return tensor.item()

    assert ranks(3, "hosts").run(body) == [27] * 3


def test_an_idle_rank_notices_that_its_monitor_has_gone():
    ours, theirs = socket.socketpair()
    blamed = queue.SimpleQueue()
    engine = Engine(
        1, ["a", "b"], MonitorClient(1, wire.Channel(ours), int), lambda *cause: blamed.put(cause)
    )
    theirs.close()
    assert blamed.get(timeout=30) == (1, "has lost its host's monitor process.")
    engine.close()
