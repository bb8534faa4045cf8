"""On GPUs a regular step agrees once and never waits for the device. Any other is right, or raises."""

import copy
import re

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import horovod.torch as hvd
import simulated_gpu
from rondel import MismatchError
from rondel.runtime import job


def cost(wrap, scaling=False, clipping=False):
    """The launches, host waits, NCCL calls and agreements of each step after the first two."""
    torch.manual_seed(0)
    model = nn.Sequential(*[nn.Linear(64, 64) for _ in range(80)]).cuda()
    optimizer, batch = wrap(optim.SGD(model.parameters(), 0.01)), torch.ones(2, 64, device="cuda")
    scaler, engine, found = torch.amp.GradScaler(init_scale=2, enabled=scaling), job.current.engine, []
    for _ in range(5):
        simulated_gpu.reset()
        agreements, encode = [], engine._encode
        engine._encode = lambda call, seen=agreements, encode=encode: (seen.append(call), encode(call))[1]
        optimizer.zero_grad()
        scaler.scale(model(batch * hvd.rank()).square().mean()).backward()
        if clipping:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        scaler.step(optimizer)
        scaler.update()
        del engine._encode
        launches, waits, nccl = simulated_gpu.counts()
        found.append((launches.total(), len(waits), nccl, len(agreements)))
    return found[1:]


@pytest.mark.parametrize(
    ("compression", "options"),
    [("none", {}), ("fp16", {"scaling": True}), ("bf16", {"scaling": True, "clipping": True})],
)
def test_a_step_agrees_once_and_adds_no_wait_and_few_launches(ranks, compression, options):
    def body():
        if not simulated_gpu.installed():
            return None
        chosen = getattr(hvd.Compression, compression)
        alone = cost(lambda plain: plain, **options)
        return alone, cost(lambda plain: hvd.DistributedOptimizer(plain, None, chosen), **options)

    for found in ranks(3, "nccl").run(body):
        for alone, (launches, waits, nccl, agreements) in zip(
            *found or pytest.skip("a real GPU"), strict=True
        ):
            assert (waits - alone[1], agreements) == (0, 1)
            assert launches - alone[0] <= 40  # DDP takes 323
            width = 4 if compression == "none" else 2
            assert [call.kind for call in nccl] == ["allreduce"] * 2
            assert sum(call.bytes for call in nccl) == pytest.approx(80 * 65 * 64 * width, rel=0.01)


def test_optimizer_state_goes_from_gpu_to_gpu(ranks):
    def body():
        torch.manual_seed(0)
        model = nn.Conv2d(8, 8, 3).cuda().to(memory_format=torch.channels_last)
        optimizer, reference = (optim.Adam(model.parameters()) for _ in range(2))
        model(torch.ones(1, 8, 3, 3, device="cuda")).sum().backward()
        for each in [reference, optimizer][: 1 + (hvd.rank() == 1)]:
            each.step()
        hvd.allreduce(model.bias)  # a group's first CUDA call connects
        if counted := simulated_gpu.installed():
            simulated_gpu.reset()
        hvd.broadcast_optimizer_state(optimizer, 1)
        if counted:
            _, waits, nccl = simulated_gpu.counts()
            assert not waits and sum(call.bytes for call in nccl) == 2 * (8 * 8 * 9 + 8) * 4
        assert_close(*[each.state_dict()["state"] for each in (optimizer, reference)], check_stride=True)

    ranks(3, "nccl").run(body)


def train(change, steps=6, **options):
    """Rank r's gradient is r, until `change(step, weight)`. Returns the weight, or the step that raised."""
    weight = torch.zeros(4, device="cuda", requires_grad=True)
    optimizer = hvd.DistributedOptimizer(optim.SGD([weight], 1), **options)
    try:
        for step in range(steps):
            optimizer.zero_grad()
            (weight * hvd.rank()).sum().backward()
            change(step, weight)
            optimizer.step()
        optimizer.zero_grad()
        optimizer.synchronize()
    except MismatchError as error:
        return step, str(error)
    return weight[0].item()


def adding(steps, through_data=False, ranks=(0, 1, 2)):
    def change(step, weight):
        if step in steps and hvd.rank() in ranks:
            (weight.grad.data if through_data else weight.grad).add_(3 * hvd.rank())

    return change


@pytest.mark.parametrize(
    ("change", "want"),
    [
        (adding(range(6), through_data=True), -24),
        (adding([0, 4], through_data=True, ranks=[1]), -8),
        (adding([3, 4]), -12),
    ],
)
def test_a_write_is_averaged_if_the_first_step_or_all_version_counters_show_it(ranks, change, want):
    assert ranks(3, "nccl").run(train, change) == [pytest.approx(want)] * 3


@pytest.mark.parametrize("at", [3, 99])
def test_a_later_write_through_data_raises_on_all_ranks(ranks, at):
    def change(step, weight):
        adding([at], through_data=True)(step, weight)
        torch.cuda.synchronize()  # so that it is known when the summary arrives

    ((step, error),) = set(ranks(3, "nccl").run(train, change, min(100, at + 5)))
    assert at <= step <= at + 2 and "p.grad.data.add_" in error and "RONDEL_CUDA_CALLS=checked" in error


def one_more_pass(step, weight):
    if (step, hvd.rank()) == (3, 1):
        weight.sum().backward()


@pytest.mark.parametrize("change", [adding([3], ranks=[1]), one_more_pass])
def test_one_rank_that_departs_from_a_regular_loop_is_named(ranks, change):
    for _, error in ranks(3, "nccl").run(train, change):
        assert re.match(r"rank 1 departed .*\n.* step at \S+:\d+", error)


@pytest.mark.parametrize("options", [{}, {"op": hvd.Sum}, {"gradient_predivide_factor": 2}])
def test_layers_that_are_skipped_only_later_and_two_optimizers_in_one_pass(ranks, options):
    def loss(model, step, rank):
        paths = {3: [[0, 1, 2], [2], [1, 0]], 4: [[2], [1, 2], [2, 1]]}.get(step, [[0, 1, 2]] * 3)
        return nn.Sequential(*[model[i] for i in paths[rank]])(torch.ones(2).cuda() * rank).tanh().sum()

    def body():
        torch.manual_seed(0)
        model = nn.ModuleList(nn.Linear(2, 2) for _ in range(3)).cuda()
        alone = copy.deepcopy(model)
        halves = [[layer.weight for layer in model], [layer.bias for layer in model]]
        optimizers = [hvd.DistributedOptimizer(optim.SGD(half, 0.1, 0.9), **options) for half in halves]
        optimizers.append(optim.SGD(alone.parameters(), 0.1, 0.9))
        for step in range(6):
            for optimizer in optimizers:
                optimizer.zero_grad()
            loss(model, step, hvd.rank()).backward()
            (sum(loss(alone, step, rank) for rank in range(3)) / (1 if "op" in options else 3)).backward()
            assert (model[0].weight.grad is None) == (step == 4)
            for optimizer in optimizers:
                optimizer.step()
        assert_close(*[[param.cpu() for param in each.parameters()] for each in (model, alone)])
        return [optimizer._stepper.gradients.steady.skipped for optimizer in optimizers[:2]]

    assert ranks(3, "nccl").run(body) == [[9, 9]] * 3


def test_uneven_data_ends_with_join_and_training_goes_on(ranks):
    def body():
        weight, seen = torch.zeros(1, device="cuda", requires_grad=True), []
        optimizer = hvd.DistributedOptimizer(optim.SGD([weight], 1))
        for _ in range(2):
            for _ in range(3 + hvd.rank()):
                optimizer.zero_grad()
                (3 * weight).sum().backward()
                optimizer.step()
                seen.append(round(weight.grad.item(), 4))
            hvd.join()
        return seen

    assert ranks(3, "nccl").run(body) == [[3, 3, 3, 2, 1][: 3 + rank] * 2 for rank in range(3)]
