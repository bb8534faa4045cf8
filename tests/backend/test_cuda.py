"""CUDA tensors through the backend. The oracle is the same call on CPU tensors, or torch's own NCCL group."""

import copy
import itertools
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _coalescing_manager
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import horovod.torch as hvd
import rondel.backend  # noqa: F401
import simulated_gpu
from rondel.compat import nccl
from rondel.runtime import job

simulated = pytest.mark.skipif(torch.cuda.is_available(), reason="only the simulated GPU can count")
OP = dist.ReduceOp


def every_call(device, async_op):
    me, size, found = dist.get_rank(), dist.get_world_size(), {}

    def own(*shape, dtype=torch.float32):
        return (torch.arange(torch.Size(shape).numel()).view(shape) % 5 + me).to(device, dtype)

    def room(*shape):
        return torch.zeros(shape, device=device)

    def call(name, result, *arguments, **options):
        work = getattr(dist, name.split()[0])(*arguments, async_op=bool(async_op), **options)
        if async_op:
            work.get_future().wait() if async_op == "future" else work.wait()
        found[name] = [each.cpu() for each in result] if isinstance(result, list) else result.cpu()

    for dtype in (torch.float32, torch.bfloat16, torch.int16, torch.int64, torch.bool):
        for op in (OP.SUM, OP.MAX, OP.AVG if dtype.is_floating_point else OP.BOR):
            call(f"all_reduce {dtype} {op}", x := own(4, dtype=dtype), x, op)
    call("all_reduce layouts differ", x := own(4, 4).T if me else own(4, 4), x)
    call("all_reduce strided", x := own(8), x[::2])
    call("all_reduce empty", x := own(0), x)
    call("reduce", x := own(3), x, 1)
    call("broadcast", x := own(2, 3).T, x, 2)
    call("all_gather", out := [room(2, 2) for _ in range(size)], out, own(4))
    with torch.inference_mode():
        out = [room(2) for _ in range(size)]
    call("all_gather into inference tensors", out, out, own(2))
    call("all_gather uneven", out := [room(rank) for rank in range(size)], out, own(me))
    call("all_gather_into_tensor", out := room(size, 2), out, own(2))
    call("all_gather_into_tensor in place", out := own(size, 2), out, out[me])
    call("all_gather_into_tensor overlapping", out := own(size, 2), out, out[0])
    call("reduce_scatter", out := room(me + 1), out, [own(rank + 1) for rank in range(size)])
    call("reduce_scatter_tensor", out := room(2), out, own(size, 2), OP.AVG)
    call("reduce_scatter_tensor overlapping", (x := own(size, 2))[0], x[0], x)
    call("all_to_all", out := [room(me) for _ in range(size)], out, [own(rank) for rank in range(size)])
    call("all_to_all_single in place", x := own(size, 2), x, x)
    call("all_to_all_single", out := room(size * me, 2), out, own(3, 2), [me] * size, [0, 1, 2])
    call("gather", out := [room(2) for _ in range(size)], own(2), out if me == 1 else None, 1)
    call("scatter", out := room(2), out, [own(2) + rank for rank in range(size)] if me == 0 else None, 0)

    for function, pairs in [
        (lambda x, _: dist.all_reduce(x), [(own(2), None), (own(3), None)]),
        (dist.all_gather_into_tensor, [(room(size * n), own(n)) for n in (1, 2)]),
        (dist.reduce_scatter_tensor, [(room(n), own(size * n)) for n in (1, 2)]),
        (lambda x, root: dist.broadcast(x, root, async_op=True), [(own(2), 0), (own(3), 1)]),
    ]:
        with _coalescing_manager(device=torch.device(device), async_ops=bool(async_op)) as manager:
            for pair in pairs:
                function(*pair)
        manager.wait()
        found[f"coalesced {len(found)}"] = [result.cpu() for result, _ in pairs]

    ring = [dist.P2POp(dist.isend, own(2), (me + 1) % size), dist.P2POp(dist.irecv, room(2), (me - 1) % size)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    return found | {"ring": ring[1].tensor.cpu()}


@pytest.mark.parametrize("gpus", ["nccl", "shared gpu"])
def test_every_call_gives_what_it_gives_on_the_cpu(in_group, gpus):
    def body():
        for async_op in (False, "wait", "future"):
            assert_close(every_call("cuda", async_op), every_call("cpu", async_op))

    in_group(3, gpus, body)


def counted(step):
    step()
    dist.barrier()
    simulated_gpu.reset()
    step()
    launches, waits, calls = simulated_gpu.counts()
    return launches.total(), waits, calls


@simulated
def test_a_call_is_nccls_own_with_no_wait_and_no_further_launch(in_group):
    def body():
        whole, part = (torch.ones(n, dtype=torch.bfloat16, device="cuda") for n in (300, 100))

        def step():
            dist.all_gather_into_tensor(whole, part)
            dist.reduce_scatter_tensor(part, whole)
            dist.all_reduce(whole)

        def horovods():
            hvd.allgather(part), hvd.reducescatter(whole), hvd.synchronize(hvd.allreduce_async_(whole))

        return counted(step), counted(horovods)

    calls = [
        ("allgather", "bfloat16", 200),
        ("reduce_scatter", "bfloat16", 600),
        ("allreduce", "bfloat16", 600),
    ]
    for backend, horovod in in_group(3, "nccl", body):
        assert backend == (3, [], calls)
        assert horovod == (3, [], [("allgather", "uint8", 200), *calls[1:]])


@simulated
def test_a_ddp_step_has_the_waits_launches_and_bytes_of_ddp_on_nccl(in_group):
    def body():
        def costs(wrap):
            model = nn.Sequential(*[nn.Linear(8, 8) for _ in range(80)]).cuda()
            net, optimizer, batch = (
                wrap(model),
                torch.optim.SGD(model.parameters(), 0.1),
                torch.ones(2, 8).cuda(),
            )

            def step():
                optimizer.zero_grad()
                net(batch).sum().backward()
                optimizer.step()

            step()  # the second step rebuilds the buckets
            return counted(step)

        def ddp(group):
            return lambda model: nn.parallel.DistributedDataParallel(
                model, process_group=group, bucket_cap_mb=0.008
            )

        return costs(lambda model: model)[0], costs(ddp(None)), costs(ddp(dist.new_group(backend="nccl")))

    for alone, ours, torchs in in_group(3, "nccl", body):
        assert ours == torchs
        launches, waits, calls = ours
        assert (launches - alone, waits, len(calls)) == (323, [], 3)


@simulated
def test_fsdp2_prefetches_as_on_nccl(in_group):
    def body():
        torch.manual_seed(0)
        alone = nn.Sequential(*[nn.Linear(6, 6) for _ in range(3)]).cuda()
        batch = torch.randn(3, 4, 6).cuda()

        def costs(group):
            model, issued = copy.deepcopy(alone), []
            for module in *model, model:
                fully_shard(module, mesh=DeviceMesh.from_group(group, "cuda"))
            for layer, following in itertools.pairwise(model):
                layer.set_modules_to_forward_prefetch([following])
                layer.register_forward_hook(lambda *_: issued.append(len(simulated_gpu.device.calls)))

            def step():
                model.zero_grad()
                model(batch[dist.get_rank()]).square().mean().backward()

            return counted(step), issued[2:], [each.grad.full_tensor().cpu() for each in model.parameters()]

        ours, torchs = costs(dist.group.WORLD), costs(dist.new_group(backend="nccl"))
        alone(batch).square().mean().backward()
        assert_close(ours[2], [each.grad.cpu() for each in alone.parameters()])
        return ours[:2], torchs[:2]

    for ours, torchs in in_group(3, "nccl", body):
        assert ours == torchs
        (_, waits, _), gathers_issued_by_the_end_of_each_layer = ours
        assert (waits, gathers_issued_by_the_end_of_each_layer) == ([], [2, 3])


def test_a_late_rank_does_not_hold_up_the_cpu_of_its_peers(in_group):
    def body():
        def calls():
            dist.all_reduce(part)
            dist.all_gather_into_tensor(whole, part, async_op=True).wait()

        whole, part = torch.zeros(3, device="cuda"), torch.ones(1, device="cuda")
        calls()  # NCCL connects
        dist.barrier()
        if dist.get_rank() < 2:
            calls()
            work = dist.broadcast(whole, 0, async_op=True)
            with pytest.raises(hvd.HorovodInternalError, match="can be waited for again"):
                work.wait(timedelta(seconds=0.01))
        hvd.barrier()  # rank 2 starts only when the others have come this far
        if dist.get_rank() == 2:
            calls()
            work = dist.broadcast(whole, 0, async_op=True)
        work.wait()
        return whole.tolist()

    assert in_group(3, "nccl", body) == [[9, 9, 9]] * 3


def test_device_id_connects_at_once_and_pg_options_reach_nccl(ranks):
    def body():
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        device, timeout = torch.device("cuda", torch.cuda.current_device()), timedelta(seconds=100)
        dist.init_process_group("rondel", device_id=device, pg_options=options, timeout=timeout)
        (communicator,) = (each for owner, each in job.current.routes.direct.items() if owner[0] == "0")
        used = nccl.backend(communicator.group).options
        assert (used.is_high_priority_stream, used._timeout) == (True, timedelta(seconds=160))
        mesh = dist.init_device_mesh("cuda", (3, 1))  # which must not try to split the group
        dist.all_reduce(total := torch.ones(1, device=device), group=mesh.get_group(0))
        dist.destroy_process_group()
        return total.item()

    assert ranks(3, "nccl").run(body) == [3] * 3


def test_calls_can_be_captured_in_a_graph(in_group):
    def body():
        dist.all_reduce(tensor := torch.ones(2, device="cuda"))
        dist.barrier()
        if simulated_gpu.installed():  # which replays nothing, but shows what would spoil a capture
            simulated_gpu.reset()
            simulated_gpu.device.capturing = True
            dist.all_reduce(tensor)
            hvd.allreduce_(tensor, op=hvd.Sum)
            simulated_gpu.device.capturing = False
            assert not simulated_gpu.counts().waits
        else:
            hvd.allreduce(tensor)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                dist.all_reduce(tensor)
                hvd.allreduce_(tensor, op=hvd.Sum)
            graph.replay()
        engine = job.current.engine
        engine.launched.wait(engine.check_gpu)  # the watchdog never reports a captured call
        return tensor.tolist()

    assert in_group(3, "nccl", body) == [[27, 27]] * 3
