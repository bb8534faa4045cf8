import copy
import itertools
import math
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import horovod.torch as hvd
import rondel.cpu
import simulated_gpu
from profile_jobs import switched, through
from rondel.runtime import numerics
from rondel.runtime.finite import look_finite

ON = {"RONDEL_CHECK_NUMERICS": "1"}
DOORS = pytest.mark.parametrize("door", ["horovod", "ddp"])


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def batch(step, device="cpu"):
    return torch.randn(5, 4, generator=torch.Generator().manual_seed(10 * step + hvd.rank())).to(device)


def train(door="horovod", steps=4, seed=0, lr=0.1, spoil=None, after=None, device="cpu"):
    """`spoil` is a rank and a step at which the first layer's weight gets a NaN gradient."""
    plain = network(seed).to(device)
    with through(door, plain, torch.optim.SGD(plain.parameters(), lr)) as (model, optimizer):
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            loss = model(batch(step, device)).square().mean()
            if (hvd.rank(), step) == spoil:
                loss = loss + (0 * plain[0].weight[0, 0]).sqrt()
            loss.backward()
            optimizer.step()
            if after:
                after(plain, step)
    return plain.state_dict()


def said(pool, function, *args, **kwargs):
    return [text for text, _ in pool.run(switched, ON, function, *args, **kwargs)]


def error(pool, function, *args, **kwargs):
    """All ranks raise the same."""
    (text,) = {text.partition("NumericsError: ")[2] for text in said(pool, function, *args, **kwargs)}
    return text


@pytest.mark.parametrize(
    ("door", "step", "transport"), [("horovod", 1, "shm"), ("ddp", 3, "shm"), ("horovod", 4, "nccl")]
)
def test_the_rank_step_and_parameter_of_the_first_bad_gradient_are_named(ranks, door, step, transport):
    device = "cuda" if transport == "nccl" else "cpu"
    text = error(ranks(3, transport), train, door, spoil=(2, step), device=device)
    assert re.match(
        rf"step {step} has .* began on rank 2 \(\S+\), in the gradient of (module\.)?0\.weight", text
    )


@DOORS
def test_a_healthy_job_is_passed_with_the_same_result(ranks, door):
    plain, checked = (ranks(3).run(switched, variables, train, door, 100)[0] for variables in ({}, ON))
    assert checked[0].endswith("all gradients of 100 steps were finite. Replicas were compared 2 times.\n")
    assert_close(checked[1], plain[1], rtol=0, atol=0)


def scaled(door, fused=False, broken=False):
    plain, scaler = network(), torch.amp.GradScaler("cpu", 2.0**20, backoff_factor=1 / 16)
    with through(door, plain, torch.optim.SGD(plain.parameters(), 0.1, fused=fused)) as (model, optimizer):
        for step in range(10):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(batch(step) * (math.nan if broken and hvd.rank() == 1 else 1)).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 2.0**20


@pytest.mark.parametrize(("door", "fused"), [("horovod", False), ("ddp", False), ("ddp", True)])
def test_the_overflows_of_gradscaler_do_not_count_but_a_nan_at_any_scale_does(ranks, door, fused):
    text = said(ranks(3), scaled, door, fused)[0]
    assert re.search("all gradients of (8 steps .* skipped 2|9 steps .* skipped 1) more", text)
    assert re.match(r"step 1 has no finite .* began on rank 1 ", error(ranks(3), scaled, door, fused, True))


def test_two_scalers_skip_no_step_of_a_healthy_job(ranks):
    def body():
        optimizer = torch.optim.SGD((model := network()).parameters())
        scalers = [torch.amp.GradScaler("cpu", 2.0) for _ in range(2)]
        for step in range(3):
            for scaler in scalers:
                scaler.scale(model(batch(step)).sum()).backward()
                scaler.step(optimizer)
            for scaler in scalers:
                scaler.update()

    assert "all gradients of 6 steps were finite. No replicas" in said(ranks(3), body)[0]


def test_a_nan_in_one_shard_is_traced_to_the_rank_that_made_it(ranks):
    def body():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        dist.init_process_group("rondel")
        model, mesh = network(), init_device_mesh("cpu", (3,))
        for module in model[0], model:
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters())
        flaw = torch.tensor([math.nan if hvd.rank() == 2 else 1] + [1] * 7)  # in rank 0's rows

        def spoil(_, __, output):
            output.register_hook(lambda grad: grad * flaw)

        model[0].register_forward_hook(spoil)
        model(batch(0)).sum().backward()
        try:
            with mock.patch.object(numerics, "_PATIENCE", 1.0):
                optimizer.step()
        finally:
            model.to("cpu")  # which refuses parameters that have weak references
            dist.destroy_process_group()

    first, *others = said(ranks(3), body)
    assert re.search(r"step 1 .* of 0\.weight that .* began on rank 2 \(\S+\), in the gradient of 0\.", first)
    assert not any("NumericsError" in text for text in others)


def test_a_step_on_a_gpu_can_be_captured(ranks):
    def body():
        optimizer = torch.optim.SGD([weight := torch.zeros(2, device="cuda", requires_grad=True)], 1)
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        if simulated_gpu.installed():
            simulated_gpu.reset()
            with mock.patch.object(simulated_gpu.device, "capturing", True):
                optimizer.step()
            assert not simulated_gpu.counts().waits
        else:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
            graph.replay()
        assert weight.tolist() == [-2, -2]

    assert "does not check the steps of a CUDA graph" in said(ranks(3, "nccl"), body)[0]


def test_a_nan_that_autograd_did_not_make_blames_no_rank(ranks):
    def by_hand():
        optimizer = torch.optim.SGD((model := network()).parameters())
        model(batch(0)).sum().backward()
        model[2].bias.grad[0] = math.inf
        optimizer.step()

    assert re.match(r"step 1 .* of 2\.bias that .* finite on ranks 0-2\.", error(ranks(3), by_hand))


def test_a_gradient_that_was_not_watched_is_not_called_finite(ranks):
    def bare():
        (weight := torch.zeros(3, requires_grad=True)).sqrt().sum().backward()
        torch.optim.SGD([weight]).step()

    assert "of a parameter of shape [3] that is not finite. Where it began is unk" in error(ranks(3), bare)


def test_a_name_that_repeats_gets_its_shape(ranks):
    def past_the_model():
        optimizer = torch.optim.SGD((model := network()).parameters())
        (model.forward(batch(0)).sum() + (0 * model[2].bias).sqrt().sum()).backward()
        optimizer.step()

    assert "in the gradient of bias of shape [2]." in error(ranks(3), past_the_model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
@pytest.mark.parametrize("count", [1, 7, 67, 40_000])
def test_one_bad_value_is_seen_wherever_it_lies(dtype, count):
    good = torch.full((2 * count,), 6e4, dtype=dtype)
    assert look_finite([good, good[::2], good[:0]])
    for index, bad in itertools.product({0, count // 2, count - 1}, [math.nan, math.inf, -math.inf]):
        (spoilt := good.clone())[2 * index] = bad
        assert not any(look_finite([good, each]) for each in (spoilt, spoilt[::2], spoilt[: 2 * index + 1]))
        assert look_finite([spoilt[1::2], spoilt[: 2 * index], spoilt[2 * index + 1 :]])


def test_a_forgotten_broadcast_is_found(ranks):
    text = error(ranks(3), lambda: train(seed=hvd.rank() == 0))
    assert text.startswith("after step 1, rank 0 and ranks 1-2 have the same gradients but different")
    assert "0.weight, 0.bias, 2.weight and 1 more. Broadcast the parameters" in text


@DOORS
def test_a_setting_that_differs_is_named(ranks, door):
    text = error(ranks(3), lambda: train(door, lr=0.2 if hvd.rank() == 2 else 0.1))
    assert "The optimizer's lr is 0.2 on rank 2, and 0.1 on rank 0." in text


def test_replicas_that_part_later_are_found_and_rounding_is_only_mentioned(ranks):
    def nudged(factor):
        def after(model, step):
            if (hvd.rank(), step) == (1, 99):
                model[2].bias.data *= factor

        train(steps=100, after=after)

    assert re.match(r"after step 100, rank 1 and ranks 0, 2 .*: 2\.bias\. Look", error(ranks(3), nudged, 2))
    text = said(ranks(3), nudged, 1 + 1e-6)[0]
    assert "differ by about a rounding error" in text and "NumericsError" not in text


def independent():
    optimizer = torch.optim.SGD((model := network(hvd.rank())).parameters())
    (0 * model(batch(0))).sum().backward()  # equal gradients, but zero
    optimizer.step()


def private_optimizer():
    if hvd.rank() == 0:
        independent()
    train()


def uneven():
    train(steps=0 if hvd.rank() else 2)
    hvd.join()


def subsets():
    pair = hvd.add_process_set([0, 1])
    model = network(hvd.rank() == 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if pair.included():
        optimizer = hvd.DistributedOptimizer(optimizer, process_set=pair)
    model(batch(0)).sum().backward()
    optimizer.step()


def tuned_before_the_broadcast():
    torch.manual_seed(hvd.rank())
    model = nn.Linear(4, 2)
    rondel.cpu.optimize(model, torch.optim.SGD(model.parameters()), torch.ones(2, 4), keep_memory=False)
    train()


def unusual_parameters():
    torch.manual_seed(0)
    model = nn.ModuleList(
        [nn.Embedding(9, 4, sparse=True), nn.LazyLinear(2), nn.Linear(2, 2, dtype=torch.cfloat)]
    )
    model[2].bias.requires_grad_(False)

    def closure():
        loss = model[2](model[1](model[0](torch.tensor([1, 2]))).cfloat()).abs().sum()
        loss.backward()
        return loss

    closure()
    torch.optim.SGD(model.parameters(), 0.1).step(closure)
    copy.deepcopy(model)


def gradients_without_memory():
    optimizer = torch.optim.SGD((model := network()).parameters())
    torch.autograd.grad(model(batch(0)).sum(0), model[0].weight, torch.eye(2), is_grads_batched=True)
    model[0].weight.sgn().sum().backward()  # zeros that torch does not allocate
    optimizer.step()


@pytest.mark.parametrize(
    ("function", "compared"),
    [
        (independent, False),
        (private_optimizer, None),
        (uneven, False),
        (subsets, True),
        (tuned_before_the_broadcast, True),
        (unusual_parameters, True),
        (gradients_without_memory, False),
    ],
)
def test_ranks_that_rightly_differ_neither_hang_nor_raise(ranks, function, compared):
    first, *others = said(ranks(3), function)
    assert "were finite" in first and not any("NumericsError" in text for text in (first, *others))
    assert compared is None or ("No replicas were compared" not in first) == compared


def test_the_end_of_the_job_removes_the_hooks(ranks):
    def hooks():
        count = len(nn.modules.module._global_forward_pre_hooks | nn.modules.module._global_forward_hooks)
        return count, torch.amp.GradScaler.update.__code__.co_filename

    before = ranks(3).run(hooks)
    assert ranks(3).run(switched, ON, hooks)[0][1] != before[0]
    assert ranks(3).run(hooks) == before
