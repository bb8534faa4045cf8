"""Hung, mismatched and interrupted calls on CUDA tensors. The ranks form a new job after each failure."""

import contextlib
import gc
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import cuda_stubs
import horovod.torch as hvd
import rondel
import rondel.backend
import simulated_gpu
from ranks import on_gpus
from rondel.bootstrap import elastic_client
from rondel.runtime import autograd_thread, engine, job, monitor_client
from rondel.system import frames

simulated = pytest.mark.skipif(
    torch.cuda.is_available() and not cuda_stubs.device, reason="a real GPU cannot be made to hang"
)


def device():
    return cuda_stubs.device or simulated_gpu.device


@contextlib.contextmanager
def own_job(checked=False, timeout=0):
    """With a default group. The job that the shared ranks had is formed again afterwards."""
    if checked:
        hvd.shutdown()
        with mock.patch.dict(os.environ, RONDEL_CUDA_CALLS="checked"):
            hvd.init()
    dist.init_process_group("rondel")
    dist.all_reduce(torch.ones(1, device="cuda"))
    hvd.allreduce(torch.ones(1, device="cuda"))
    job.current.engine.launched.wait(job.current.engine.check_gpu)
    dist.barrier()
    if simulated_gpu.installed():
        simulated_gpu.reset()
    with mock.patch.dict(os.environ, RONDEL_NCCL_TIMEOUT_SECONDS=str(timeout)):
        yield
    dist.destroy_process_group()
    hvd.shutdown()
    device().hung = device().broken = False
    hvd.init()


def line(offset=0):
    frame = sys._getframe(1)
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno + offset}"


def raised_by_a_later_wait(work):
    with pytest.raises(hvd.HorovodInternalError) as caught:
        while True:
            work.wait()
            time.sleep(0.01)
    return caught


def test_a_mismatch_is_raised_by_a_later_wait_and_frees_the_gpu(ranks):
    def body():
        with own_job():
            tensor = torch.ones(1 + hvd.rank() // 2, device="cuda")
            work, place = dist.all_reduce(tensor, async_op=True), line()
            caught = raised_by_a_later_wait(work)
            torch.cuda.synchronize()
            with pytest.raises(rondel.MismatchError):
                dist.all_reduce(tensor)
        return caught.type, str(caught.value), place

    for kind, text, place in ranks(3, "nccl").run(body):
        assert kind is rondel.MismatchError
        assert f"float32 [2] cuda  {place}" in text and text.count(place) == 2


def test_checked_calls_are_agreed_first_and_have_finished_when_they_return(ranks):
    def body():
        with own_job(checked=True):
            with pytest.raises(rondel.MismatchError):
                dist.all_reduce(torch.ones(1 + hvd.rank(), device="cuda"))
            # In bfloat16 each 1 would vanish beside the 256.
            uneven = torch.tensor([1.0 if hvd.rank() else 256.0], dtype=torch.bfloat16, device="cuda")
            dist.all_reduce(uneven)
            with torch.cuda.stream(torch.cuda.Stream()):
                return uneven.item()

    assert ranks(3, "nccl").run(body) == [258] * 3


def test_a_rank_that_never_comes_is_named_at_the_timeout(ranks):
    def body():
        with own_job():
            if hvd.rank() == 2:
                while not job.current.engine.failure:
                    time.sleep(0.01)
                return None
            dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
            work, place = dist.all_reduce(torch.ones(1, device="cuda"), async_op=True), line()
            return str(raised_by_a_later_wait(work).value), place

    for text, place in ranks(3, "nccl").run(body)[:2]:
        assert f"timed out after 0.2 s in allreduce at {place}, waiting for " in text and "rank 2" in text


@simulated
@pytest.mark.parametrize(
    ("fault", "words"), [("hung", "timed out after 0.2 s"), ("broken", "error from NCCL")]
)
def test_a_collective_that_fails_on_the_gpu_raises_and_is_aborted_not_shut_down(ranks, fault, words):
    def body():
        with own_job(timeout=0.2 if fault == "hung" else 0):
            setattr(device(), fault, hvd.rank() == 1)
            with pytest.raises(rondel.PeerError, match=words):
                hvd.allreduce(torch.ones(1, device="cuda"), name="loss")
                job.current.engine.settle()
                hvd.barrier()
        return simulated_gpu.device.endings

    endings = ranks(3, "nccl").run(body)
    assert cuda_stubs.device or endings == [["abort", "abort"]] * 3


@simulated
def test_an_elastic_worker_is_freed_from_its_gpu_and_commits_no_garbage(ranks):
    def body():
        with own_job(timeout=0.2):
            model = nn.Linear(1, 1, bias=False).cuda()
            nn.init.ones_(model.weight)
            state = hvd.elastic.TorchState(model)
            device().hung = hvd.rank() == 1
            with (
                pytest.raises(rondel.PeerError),
                mock.patch.object(elastic_client, "is_worker", lambda: True),
            ):
                assert hvd.allreduce_(model.weight.data).isnan().item()  # the abort ends this wait
                state.commit()
            state.restore()
            return model.weight.item()

    assert ranks(3, "nccl").run(body) == [1] * 3


@simulated
def test_any_other_script_that_is_stuck_on_its_gpu_ends_before_it_sees_garbage():
    def body():
        hvd.allreduce(torch.ones(1, device="cuda")).item()
        os.environ["RONDEL_NCCL_TIMEOUT_SECONDS"] = "0.1"
        monitor_client._GPU_STUCK_SECONDS, device().hung = 0.1, True
        print("the script saw", hvd.allreduce(torch.ones(1, device="cuda"), name="loss").item(), flush=True)

    pool = on_gpus(1, "nccl")
    pool.send(body)
    pool.hang_up()
    status, output = pool._launcher.wait(60), pool.output()
    pool.close()
    assert status and "the script saw" not in output
    assert 'timed out after 0.1 s in allreduce "loss" at ' in output


def backward_with_a_call():
    """Autograd makes the call on its own thread, with no frame of this file on that thread's stack."""
    weight = torch.ones(1, device="cuda", requires_grad=True)
    loss = hvd.allreduce(weight, name="x").sum()
    if hvd.rank() == 0:
        backward_with_a_call.place = line(+1)
        loss.backward()


def test_a_deadlock_on_autograds_thread_is_found_and_names_the_line_of_backward(ranks):
    def body():
        with mock.patch.object(engine, "DAEMON_THREAD_SECONDS", 0):
            with pytest.raises(rondel.DeadlockError) as caught:
                backward_with_a_call()
                hvd.barrier()
            with pytest.raises(rondel.DeadlockError):  # nor does that thread hide a later one
                hvd.allreduce(torch.ones(1), name=str(min(hvd.rank(), 1)))
        return str(caught.value), getattr(backward_with_a_call, "place", None)

    (text, place), *_ = ranks(3, "nccl").run(body)
    assert place in text


def test_ctrl_c_ends_a_wait_on_autograds_thread(ranks):
    def press():
        while not autograd_thread.watcher:
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def body():
        with own_job():
            if hvd.rank():
                backward_with_a_call()
                while not os.path.exists(flag):
                    time.sleep(0.01)
                return
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Thread(target=press, name="rondel-test", daemon=True).start()
            with pytest.raises(KeyboardInterrupt):
                backward_with_a_call()
            with pytest.raises(KeyboardInterrupt):  # Python's own handler is back
                signal.raise_signal(signal.SIGINT)
            open(flag, "w").close()

    pool = ranks(3, "nccl")
    flag = f"{pool._folder.name}/interrupted"
    pool.run(body)


def test_no_collection_starts_while_the_threads_frames_are_read():
    with mock.patch.object(sys, "_current_frames", gc.isenabled):
        assert frames.of_threads() is False
    assert gc.isenabled()
