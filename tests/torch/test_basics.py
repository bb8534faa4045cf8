import contextlib
import importlib
import inspect
import os
import subprocess
import sys
import time

import psutil
import pytest
import torch

import horovod.torch as hvd
import ranks as real
import rondel
from horovod.common import util


def test_identity(ranks):
    def body():
        place = hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()
        assert hvd.gloo_enabled() and not hvd.mpi_enabled() and hvd.mpi_ops.is_homogeneous()
        assert hvd.init() is None and hvd.global_process_set.ranks == [0, 1, 2]
        return place

    assert ranks(3).run(body) == [(rank, 3, rank, 3, 0, 1) for rank in range(3)]


def test_a_plain_process_is_a_job_of_one_rank():
    for probe in (hvd.rank, hvd.local_size, hvd.stop_timeline, hvd.mpi_threads_supported):
        with pytest.raises(ValueError):
            probe()
    with pytest.raises(hvd.HorovodInternalError, match="init"):
        hvd.allreduce(torch.ones(1))
    hvd.init()
    try:
        assert (hvd.rank(), hvd.size(), hvd.join()) == (0, 1, 0)
        assert hvd.allreduce(torch.tensor(3.0), postscale_factor=2) == 6
    finally:
        hvd.shutdown()
    assert not hvd.is_initialized() and hvd.shutdown() is None


def test_no_thread_runs_on_into_pythons_end_where_freeing_a_tensor_would_abort():
    script = (
        "import atexit, threading; atexit.register(lambda: print(*[t.name for t in threading.enumerate()]))\n"
        "import torch, horovod.torch as hvd; hvd.init(); hvd.allreduce(torch.ones(1))"
    )
    alive = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    # The thread of a closed listener holds only its socket, and may take 50 ms more to end.
    assert set(alive) - {"rondel-listen"} == {"MainThread"}


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_jobs_end_and_start_again_in_other_shapes(python, transport):
    def after_rank_1_left():
        if hvd.rank() != 1:
            for _ in range(2):
                with pytest.raises(rondel.PeerError, match="rank 1 has left"):
                    hvd.allreduce(torch.ones(1))
        hvd.shutdown()
        pair = hvd.ProcessSet([0, 2])
        hvd.init(process_sets=[pair])
        rank = hvd.rank()
        total = pair.included() and hvd.allreduce(torch.tensor(rank + 1), op=hvd.Sum, process_set=pair).item()
        hvd.barrier()
        hvd.shutdown()
        hvd.init(comm=[2, 0] if rank != 1 else [1])
        return total, hvd.rank(), hvd.allgather_object(rank)

    with contextlib.closing(real.local(3, transport, python)) as job:
        assert job.run(after_rank_1_left) == [(4, 1, [2, 0]), (False, 0, [1]), (4, 0, [2, 0])]


def test_a_rank_that_cannot_map_shared_memory_takes_all_to_gloo_and_they_say_so(python):
    def body():
        from rondel.transport import shm

        rank = hvd.rank()
        hvd.shutdown()
        if rank == 1:
            fetch = shm._fetch
            shm._fetch = lambda name, cleanup: fetch(name + "gone", cleanup)
        hvd.init()
        return hvd.allreduce(torch.tensor(1), op=hvd.Sum).item()

    with contextlib.closing(real.local(2, "auto", python)) as job:
        assert job.run(body) == [2, 2]
        while "transport Gloo" not in job.output():
            time.sleep(0.05)
        assert "rank 1: could not map shared memory" in job.output()


def test_a_forked_child_neither_calls_nor_ends_the_job(ranks, transport):
    def body():
        if not (child := os.fork()):
            try:
                hvd.allreduce_(torch.ones(1))
            except hvd.HorovodInternalError:
                os._exit(7)
            os._exit(1)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), hvd.allreduce(torch.tensor(2)).item()

    assert ranks(3, transport).run(body) == [(7, 2)] * 3


def test_memory_does_not_grow_with_the_tensor_or_the_calls(ranks):
    def body():
        def kilobytes(field):
            with open("/proc/self/status") as status:
                return next(int(line.split()[1]) for line in status if line.startswith(field))

        large, weight = torch.ones(30_000_000, 2), torch.nn.Parameter(torch.ones(3))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight]))
        with open("/proc/self/clear_refs", "w") as peak:
            peak.write("5")
        before = kilobytes("VmRSS")
        hvd.allreduce_(large)
        hvd.allreduce_(large[:, 0])
        assert kilobytes("VmHWM") - before < 32_000
        peaks = [0] * 6  # of each 1,000 steps, in which the bounded caches fill and empty
        for step in range(6000):
            optimizer.zero_grad()
            weight.sum().backward()
            optimizer.step()
            hvd.allreduce_(torch.ones(1), name=f"loss {step % 1500}")
            if step % 4 == 0:  # off the fast path, as any call may be on a busy machine
                hvd.synchronize(hvd.allreduce_async_(torch.ones(1), name=f"metric {step}"))
            peaks[step // 1000] = max(peaks[step // 1000], sys.getallocatedblocks())
        assert max(peaks[4:]) < max(peaks[:3]) + 1000, peaks

    ranks(2).run(body)


def test_a_waiting_rank_sleeps(ranks, transport):
    def body():
        hvd.barrier()
        before = psutil.Process().num_ctx_switches().voluntary, time.process_time()
        time.sleep(1 if hvd.rank() == 0 else 0)
        hvd.barrier()
        return psutil.Process().num_ctx_switches().voluntary - before[0], time.process_time() - before[1]

    for wakings, cpu_seconds in ranks(3, transport).run(body):
        assert wakings < 200 and cpu_seconds < 0.2


def test_import_paths_and_argument_order_are_horovods():
    scale, group = "prescale_factor postscale_factor", "process_set"
    for names, arguments in {
        "allreduce": f"tensor average name compression op {scale} {group}",
        "allreduce_ allreduce_async allreduce_async_": f"tensor average name op {scale} {group}",
        "grouped_allreduce": f"tensors average name compression op {scale} {group}",
        "broadcast broadcast_ broadcast_async broadcast_async_": f"tensor root_rank name {group}",
        "alltoall alltoall_async": f"tensor splits name {group}",
        "reducescatter": f"tensor name compression op {group} {scale}",
        "grouped_reducescatter_async": f"tensors name op {group} {scale}",
        "sparse_allreduce_async": f"tensor name op {group}",
    }.items():
        for name in names.split():
            assert " ".join(inspect.signature(getattr(hvd.mpi_ops, name)).parameters) == arguments
    assert hvd.optimizer.DistributedOptimizer is rondel.torch.DistributedOptimizer
    assert hvd.functions.broadcast_object and hvd.compression.FP16Compressor is hvd.Compression.fp16
    assert importlib.import_module("horovod.common.process_sets").global_process_set is hvd.global_process_set
    assert util.split_list([1, 2, 3, 4, 5], 3) == [[1, 2], [3, 4], [5]]
    assert util.extension_available("torch") and not util.extension_available("tensorflow")
    assert util.gloo_built() and type(util.nccl_built()) is int
    for absent in ("horovod.tensorflow", "horovod.tensorflow.keras", "horovod.keras", "horovod.mxnet"):
        with pytest.raises(ImportError, match="for PyTorch only"):
            importlib.import_module(absent)
    check = "import sys, horovod, rondel.cli.run; print(horovod.__version__, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "0.28.1 False\n"
