"""CUDA tensors, over NCCL and through host memory. `torch.cuda._sleep` holds a stream back, to open races."""

import copy
import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import horovod.torch as hvd
import simulated_gpu
from ranks import on_gpus
from rondel.doctor import gpus as doctor
from rondel.doctor import printing
from rondel.runtime import job

LONG = 200_000_000  # clock cycles


@pytest.fixture(params=["nccl", "shared gpu"])
def gpus(request):
    return request.param


def test_the_route_is_chosen_and_told(ranks, gpus):
    def body():
        total = hvd.allreduce(torch.ones(2, device="cuda"), op=hvd.Sum)
        return total.tolist(), bool(job.current.routes.nccl)

    assert ranks(3, gpus).run(body) == [([3, 3], gpus == "nccl")] * 3
    assert ("go over NCCL" if gpus == "nccl" else "ranks 0 and 1 share a GPU") in ranks(3, gpus).output()


def test_a_call_sees_what_its_stream_has_queued_and_any_stream_sees_the_result(ranks, gpus):
    def body():
        making, using = torch.cuda.Stream(), torch.cuda.Stream()
        for turn in range(1, 5):
            with torch.cuda.stream(making):
                tensor = torch.zeros(1 << 20, device="cuda")
                torch.cuda._sleep(LONG)
                tensor += turn
                calls = [hvd.allreduce_async(tensor, op=hvd.Sum), hvd.allgather_async(tensor)]
                del tensor
            while turn % 2 and not all(map(hvd.poll, calls)):  # so the background thread performs them
                time.sleep(0.01)
            with torch.cuda.stream(using):
                total, rows = map(hvd.synchronize, calls)
                assert (total == 3 * turn).all() and (rows == turn).all()

    ranks(3, gpus).run(body)


def test_a_freed_result_is_not_reused_while_its_stream_still_reads_it(ranks, gpus):
    def body():
        ones, twos = (torch.full((1 << 20,), value, device="cuda") for value in (1.0, 2.0))
        for turn in range(3):
            first = hvd.allgather(ones)
            if hvd.rank() == 0:
                later = hvd.allgather_async(twos)
                torch.cuda._sleep(10 * LONG)
                copied = first.clone()
                del first
                hvd.barrier()
                hvd.synchronize(later)
                assert (copied == 1).all(), turn
            else:
                hvd.barrier()
                hvd.allgather(twos)

    ranks(3, gpus).run(body)


def test_sparse_tensors_adasum_and_join(ranks, gpus):
    def body():
        row = torch.eye(3, device="cuda")[hvd.rank()]
        if not simulated_gpu.installed():  # which has no sparse tensors
            total = hvd.sparse_allreduce_async(row.to_sparse(), "row", hvd.Sum)()
            assert total.to_dense().tolist() == [1, 1, 1]
        assert_close(hvd.allreduce(row, op=hvd.Adasum).tolist(), [1 / 3] * 3)
        if hvd.rank():
            assert hvd.allreduce(row, op=hvd.Sum).tolist() == [0, 1, 1]
        hvd.join(torch.cuda.current_device())

    ranks(3, gpus).run(body)


def train(door):
    torch.manual_seed(0)
    model = nn.Sequential(*[nn.Linear(600, 600) for _ in range(4)]).double().cuda()
    alone = copy.deepcopy(model)
    optimizer, reference = (torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (model, alone))
    if door == "horovod":
        optimizer, forward = hvd.DistributedOptimizer(optimizer, model.named_parameters()), model
    else:
        import rondel.backend  # noqa: F401

        dist.init_process_group("rondel")
        forward = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    batches = torch.randn(4, 3, 8, 600, dtype=torch.float64).cuda()
    for batch in batches:
        for net, stepper, rows in [(forward, optimizer, batch[hvd.rank()]), (alone, reference, batch)]:
            stepper.zero_grad()
            loss = net(rows).square().mean()
            torch.cuda._sleep(LONG // 10)
            loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.01)
            stepper.step()
    assert_close(model.state_dict(), alone.state_dict(), rtol=1e-10, atol=1e-12)
    if door != "horovod":
        dist.destroy_process_group()


@pytest.mark.parametrize("door", ["horovod", "ddp"])
def test_training_gives_the_weights_of_one_process(ranks, gpus, door):
    ranks(3, gpus).run(train, door)


def test_a_rank_that_dies_inside_nccl_ends_the_wait_of_its_peer():
    def body():
        hvd.allreduce(tensor := torch.ones(1 << 20, device="cuda"))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the launcher's, once rank 1 has died
        call = job.current.group().call("test", None, tensors=(("float32", "cuda", (1,)),))
        (link,) = job.current.routes.nccl._open.values()
        call.perform = lambda _: os._exit(0) if hvd.rank() else link.reduce(tensor, "sum")()
        try:
            job.current.engine.run(call)
            job.current.engine.settle()
        except hvd.HorovodInternalError as error:
            hvd.shutdown()
            print(f"{error} {torch.ones(2, device='cuda').sum().item()}", flush=True)
        sys.exit(0)

    pool = on_gpus(2, "nccl")
    pool.send(body)
    deadline = time.monotonic() + 60
    while "without finishing. 2.0" not in (output := pool.output()) and time.monotonic() < deadline:
        time.sleep(0.1)
    pool.close()
    assert "without finishing. 2.0" in output, output


def test_the_doctor_names_each_ranks_gpu_and_measures_beside_plain_nccl(ranks, gpus):
    def body():
        with mock.patch.object(doctor, "BYTES", 1 << 16), mock.patch.dict(os.environ):
            return doctor.try_allreduce()

    trials = ranks(3, gpus).run(body)
    report = json.loads(Path(__file__).parents[1].joinpath("doctor/doctor-1.json").read_text())
    text = "\n".join(printing.lines(report | {"cuda": trials}))
    assert [trial["error"] for trial in trials] == [None] * 3
    assert f"rank 2 on cuda:{trials[2]['index']}, {trials[2]['name']} {trials[2]['uuid']}" in text
    assert ("over NCCL" in text) == (", NCCL " in text) == (gpus == "nccl") and "allreduce: rondel " in text
