"""torch's wrappers, graphs and a rank's second GPU. These need a CUDA build, on GPUs or on stubs."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import cuda_stubs
import horovod.torch as hvd
from ranks import local

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of torch")
stubs = pytest.mark.skipif(not cuda_stubs.device, reason="only the stubs can count")


def layers(count=3, width=6):
    torch.manual_seed(0)
    return nn.Sequential(*[nn.Linear(width, width) for _ in range(count)]).cuda()


def sgd(model):
    return model, optim.SGD(model.parameters(), 0.1, 0.9)


def horovod(model, **options):
    return model, hvd.DistributedOptimizer(sgd(model)[1], **options)


def ddp(model, **options):
    return sgd(DistributedDataParallel(model, **options))


def zero(model):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ddp(model)[0], ZeroRedundancyOptimizer(model.parameters(), optim.SGD, lr=0.1, momentum=0.9)


def fsdp1(model):
    from torch.distributed.fsdp import FullyShardedDataParallel

    return sgd(FullyShardedDataParallel(model))


def fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    for module in *model, model:
        fully_shard(module)
    return sgd(model)


def rows():
    return torch.arange(72.0, device="cuda").view(3, 4, 6).sin()


def train(model, optimizer, batch, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def assert_trained(model, steps):
    alone, optimizer = sgd(layers())
    train(alone, optimizer, rows(), steps)
    assert_close(model(rows()), alone(rows()))


@pytest.mark.parametrize("wrap", [zero, fsdp1, fsdp2])
def test_a_wrapper_gives_the_weights_of_one_process(in_group, wrap):
    def body():
        model, optimizer = wrap(layers())
        train(model, optimizer, rows()[hvd.rank()], 4)
        assert_trained(model, 4)

    in_group(3, "nccl", body)


@pytest.mark.parametrize("wrap", [horovod, ddp])
def test_a_whole_step_can_be_captured_and_ordinary_steps_can_follow(in_group, wrap):
    def body():
        batch, stream = rows()[hvd.rank()], torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            model, optimizer = wrap(layers())
            train(model, optimizer, batch, 11)  # as DDP asks
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                train(model, optimizer, batch, 1)
            graph.replay()
            train(model, optimizer, batch, 2)
            assert_trained(model, 14)

    in_group(3, "nccl", body)


@pytest.mark.skipif(bool(cuda_stubs.device), reason="the stubs' kernels run at once")
@pytest.mark.parametrize("wrap", [horovod, ddp, fsdp2])
def test_the_cpu_runs_whole_steps_ahead_of_a_busy_gpu(in_group, wrap):
    def body():
        (model, optimizer), batch = wrap(layers()), rows()[hvd.rank()]
        train(model, optimizer, batch, 12)  # DDP times its first ten
        torch.cuda._sleep(4_000_000_000)  # clock cycles
        awake = torch.cuda.current_stream().record_event()
        train(model, optimizer, batch, 2)
        assert not awake.query()
        assert_trained(model, 14)

    in_group(3, "nccl", body)


@stubs
def test_a_rank_uses_no_gpu_but_its_own_even_if_it_never_chooses_one():
    def body():
        dist.init_process_group("rondel")
        for wrap in horovod, ddp:
            model = nn.Linear(2, 2).to(device := torch.device("cuda", hvd.rank()))
            train(*wrap(model), batch := torch.ones(2, device=device), 4)
        hvd.synchronize(hvd.allgather_async(batch))
        dist.barrier()
        return cuda_stubs.device.contexts

    with contextlib.closing(local(3)) as pool:
        assert pool.run(body) == [1, 2, 4]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_may_span_two_gpus(in_group):
    def body():
        model, own = layers(), torch.cuda.current_device()
        model[2].to(other := torch.device("cuda", (own + 1) % torch.cuda.device_count()))
        model[2].register_forward_pre_hook(lambda _, inputs: inputs[0].to(other))
        model[2].register_forward_hook(lambda *given: given[-1].to(own))
        train(*horovod(model), rows()[hvd.rank()], 4)
        assert_trained(model, 4)
        dist.all_reduce(total := torch.ones(1, device=other), async_op=True).get_future().wait()
        assert total.item() == 3

    in_group(3, "nccl", body)


@stubs
@pytest.mark.parametrize("scaling", [False, True])
def test_neither_door_waits_or_launches_more_than_ddp_on_nccl(in_group, scaling):
    def cost(model, optimizer):
        device, batch = cuda_stubs.device, torch.ones(2, 64, device="cuda")
        scaler = torch.amp.GradScaler(init_scale=2, enabled=scaling)
        for _ in range(12):  # DDP times its first ten
            before = torch.tensor([device.waits, device.launches])
            optimizer.zero_grad()
            scaler.scale(model(batch).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        return torch.tensor([device.waits, device.launches]) - before

    def body():
        ways = [horovod(layers(80, 64), compression=getattr(hvd.Compression, "fp16" if scaling else "none"))]
        for group in dist.group.WORLD, dist.new_group(backend="nccl"):
            ways.append(ddp(layers(80, 64), process_group=group))
            if scaling:
                ways[-1][0].register_comm_hook(group, fp16_compress_hook)
        alone = cost(*sgd(layers(80, 64)))
        return [(cost(*way) - alone).tolist() for way in ways]

    for optimizers, ours, torchs in in_group(3, "nccl", body):
        print(f"waits and launches: DistributedOptimizer {optimizers}, DDP {ours}, DDP on NCCL {torchs}")
        assert ours == torchs and optimizers[0] == ours[0] == 0 and optimizers[1] <= 50
