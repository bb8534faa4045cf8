"""What DistributedOptimizer, the broadcasts of state and SyncBatchNorm promise."""

import gc
import time
import weakref

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import horovod.torch as hvd
from rondel import MismatchError
from rondel.runtime import job


def linear(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(2, 1)


class Counting:
    calls = 0

    def compress(self, tensor):
        self.calls += 1
        return tensor * 4, "context"

    def decompress(self, tensor, context):
        assert context == "context"
        return tensor / 4


def test_the_wrapper_passes_for_the_optimizer(ranks):
    def body():
        model = linear()
        plain = optim.SGD(model.parameters(), lr=0.1)
        wrapped = hvd.DistributedOptimizer(plain, model.named_parameters(), hvd.Compression.fp16, 2, hvd.Sum)
        assert (
            isinstance(wrapped, optim.SGD) and str(type(wrapped)) == "<class 'horovod.torch.optimizer.SGD'>"
        )
        assert wrapped.state_dict() == plain.state_dict()
        assert (wrapped.backward_passes_per_step, wrapped.op) == (2, hvd.Sum)
        assert wrapped.process_set is hvd.global_process_set
        model(torch.ones(2)).backward()
        wrapped.zero_grad(set_to_none=False)
        assert model.bias.grad == 0
        wrapped.zero_grad(set_to_none=True)
        assert model.bias.grad is None
        weight, bias = model.parameters()
        for options in [
            {"named_parameters": dict(model.named_parameters())},
            {"named_parameters": [("same", weight), ("same", bias)]},
            {"named_parameters": [("weight", weight)]},
            {"backward_passes_per_step": 0},
            {"op": hvd.Sum, "gradient_predivide_factor": 2},
            {"groups": 0},
            {"groups": [[weight], [weight]]},
            {"groups": [["weight"]]},
        ]:
            with pytest.raises(ValueError):
                hvd.DistributedOptimizer(plain, **options)
        with pytest.raises(ValueError, match="sparse"):
            hvd.DistributedOptimizer(optim.SparseAdam([weight]), op=hvd.Adasum)
        with pytest.warns(DeprecationWarning):
            hvd.DistributedOptimizer(plain, num_groups=2, groups=[[weight, bias]])

    ranks(2).run(body)


def test_each_gradient_is_sent_once_a_step_even_with_clipping(ranks, transport):
    def body():
        model, compressor = linear(), Counting()
        optimizer = hvd.DistributedOptimizer(optim.SGD(model.parameters()), None, compressor, 3)
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(3):
                model(torch.full((2,), float(hvd.rank()))).backward()
            assert_close(model.weight.grad, torch.full((1, 2), 3.0))
            optimizer.synchronize()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return compressor.calls

    assert ranks(3, transport).run(body) == [4] * 3


def test_clipping_gradients_that_are_still_local_warns(ranks):
    def body():
        model = linear()
        optimizer = hvd.DistributedOptimizer(optim.SGD(model.parameters()), backward_passes_per_step=2)
        model(torch.ones(2)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        with pytest.warns(UserWarning, match="synchronize"):
            optimizer.step()

    ranks(2).run(body)


def scalar(**options):
    weight = torch.zeros(1, requires_grad=True)
    return weight, hvd.DistributedOptimizer(optim.SGD([weight], lr=1), **options)


def error_of(step):
    with pytest.raises(MismatchError, match=r"step at \S+:\d+") as caught:
        step()
    assert f":{caught.tb.tb_lineno}:\n" in str(caught.value)
    return str(caught.value)


def test_clipping_local_gradients_that_differ_raises_but_scaling_them_does_not(ranks):
    def body():
        weight, optimizer = scalar(backward_passes_per_step=2)
        (weight * (1 + 2 * hvd.rank())).backward()
        weight.grad /= 2
        with pytest.warns(UserWarning, match="synchronize"):
            optimizer.step()
        optimizer.zero_grad()
        (weight * (1 + 2 * hvd.rank())).backward()
        nn.utils.clip_grad_norm_([weight], 2)
        return error_of(optimizer.step), weight.item()

    for error, weight in ranks(2).run(body):
        assert "clipped before they were reduced" in error and "backward() at " in error
        assert weight == -1


def test_each_rank_may_divide_local_gradients_by_its_own_count(ranks):
    def body():
        weight, optimizer = scalar(backward_passes_per_step=8)
        for _ in range(count := 1 + 2 * hvd.rank()):
            (weight * count).backward()
        weight.grad /= count
        with pytest.warns(UserWarning, match="synchronize"):
            optimizer.step()
        return weight.item()

    assert ranks(2).run(body) == [-2, -2]


@pytest.mark.parametrize("clipping", [False, True])
def test_a_probe_from_the_line_of_training_is_undone_or_reported(ranks, clipping):
    def body():
        weight, optimizer = scalar()
        for _ in range(2):
            for phase in ["probe"] * (hvd.rank() == 0) + ["train"]:
                optimizer.zero_grad()
                (weight * (100 if phase == "probe" else hvd.rank() + 1)).backward()
                if phase == "train" and clipping:
                    nn.utils.clip_grad_norm_([weight], 10)
                    return error_of(optimizer.step)
                if phase == "train":
                    optimizer.step()
        return weight.item()

    for got in ranks(2).run(body):
        if clipping:
            rows = [line for line in got.splitlines() if line.startswith("  rank")]
            assert [row.count("backward() at ") for row in rows] == [2, 1]
        else:
            assert got == -3


@pytest.mark.parametrize("own", [(0, 2), (1, 1)])
@pytest.mark.parametrize("through_data", [False, True])
def test_gradients_written_by_hand_are_summed_in_every_step(ranks, own, through_data):
    def body():
        weight, optimizer = scalar(op=hvd.Sum)
        weight.grad, seen = torch.zeros(1), []
        for _ in range(3):
            (weight.grad.data if through_data else weight.grad).copy_(own[hvd.rank()])
            optimizer.step()
            seen.append(weight.item())
        return seen

    assert ranks(2).run(body) == [[-2, -4, -6]] * 2


def test_a_copy_of_a_sum_counts_once(ranks):
    def body():
        weight, optimizer = scalar(op=hvd.Sum)
        for _ in range(2):
            weight.sum().backward()
            weight.grad = torch.nan_to_num(weight.grad)
        optimizer.step()
        return weight.item()

    assert ranks(2).run(body) == [-4, -4]


@pytest.mark.parametrize("in_place", [False, True])
def test_a_sum_that_ranks_scale_with_other_rounding_counts_once(ranks, in_place):
    def body():
        weight, optimizer = scalar(op=hvd.Sum)
        for _ in range(2):
            weight.sum().backward()
            factor = 0.5 + 1e-7 * hvd.rank()
            weight.grad = weight.grad.mul_(factor) if in_place else weight.grad * factor
        optimizer.step()
        return weight.item()

    assert ranks(2).run(body) == [pytest.approx(-1.5)] * 2


def test_a_sum_that_ranks_change_differently_is_refused(ranks):
    def body():
        weight, optimizer = scalar(op=hvd.Sum)
        weight.sum().backward()
        weight.grad += hvd.rank()
        return error_of(optimizer.step), weight.item()

    for error, weight in ranks(2).run(body):
        assert "already summed" in error and weight == 0


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product])
def test_a_dropped_model_and_its_optimizer_are_freed(ranks, op):
    def train():
        model = linear()
        optimizer = hvd.DistributedOptimizer(optim.Adam(model.parameters()), op=op)
        for _ in range(2):
            for _ in range(2):
                model(torch.ones(2)).backward()
            optimizer.step()
        return [*map(weakref.ref, [model, model.weight, model.weight.grad, optimizer])]

    def body():
        references = [each for _ in range(20) for each in train()]
        gc.collect()
        deadline = time.monotonic() + 10  # the health thread may be looking at the last call
        while (alive := sum(each() is not None for each in references)) and time.monotonic() < deadline:
            time.sleep(0.01)
        return alive

    assert ranks(2).run(body) == [0, 0]


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("passes", [1, 2])
def test_a_step_takes_one_call_for_each_pass_and_one_more(ranks, op, passes):
    def body():
        model, engine, calls = linear(), job.current.engine, []
        optimizer, run = hvd.DistributedOptimizer(optim.SGD(model.parameters()), op=op), engine.run
        engine.run = lambda call: (calls.append(call.spec[0]), run(call))[1]
        for _ in range(3):
            model.zero_grad(set_to_none=False)
            for _ in range(passes):
                model(torch.full((2,), float(hvd.rank()))).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        del engine.run
        return calls

    assert ranks(2).run(body) == [(["backward"] * passes + ["optimizer step"]) * 3] * 2


def test_swapping_a_wrapped_parameter_is_refused(ranks):
    def body():
        model = linear()
        _optimizer = hvd.DistributedOptimizer(optim.SGD(model.parameters()))
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            for convert in (model.double, lambda: model.load_state_dict(linear().state_dict())):
                with pytest.raises(RuntimeError, match="swap"):
                    convert()
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)

    ranks(2).run(body)


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({"compression": hvd.Compression.fp16}, torch.tensor(0.1).half().item()),
        ({"compression": hvd.Compression.bf16}, torch.tensor(0.1).bfloat16().item()),
        ({"op": hvd.Max}, 0.2),
        ({"op": hvd.Product}, 0),
    ],
)
def test_options_shape_the_gradient(ranks, transport, options, want):
    def body():
        model = linear()
        optimizer = hvd.DistributedOptimizer(optim.SGD(model.parameters()), **options)
        model(torch.full((2,), hvd.rank() / 10)).backward()
        optimizer.synchronize()
        return model.weight.grad

    for got in ranks(3, transport).run(body):
        assert_close(got, torch.full((1, 2), float(want)), rtol=1e-6, atol=0)


def test_a_process_set_trains_apart(ranks, transport):
    def body():
        model, pair = linear(), hvd.add_process_set([0, 2])
        optimizer = hvd.DistributedOptimizer(optim.SGD(model.parameters()), process_set=pair)
        model(torch.full((2,), hvd.rank() ** 2.0)).backward()
        optimizer.step()
        hvd.remove_process_set(pair)
        return model.weight.grad[0, 0].item()

    assert ranks(3, transport).run(body) == [2, 1, 2]


def test_uneven_data_ends_with_join(ranks, transport):
    def body():
        model, seen = linear(), []
        optimizer = hvd.DistributedOptimizer(optim.SGD(model.parameters()))
        for _ in range(1 + hvd.rank()):
            optimizer.zero_grad()
            for _ in range(2):
                (3 * model(torch.ones(2))).backward()
            optimizer.step()
            seen.append(round(model.bias.grad.item(), 4))
        return seen, hvd.join()

    assert ranks(3, transport).run(body) == [([6], 2), ([6, 4], 2), ([6, 4, 2], 2)]


def test_parameters_are_broadcast_in_every_form(ranks, transport):
    def body():
        def build(seed):
            torch.manual_seed(seed)
            model = nn.Sequential(nn.Conv2d(2, 3, 2).requires_grad_(False), nn.BatchNorm2d(3))
            model(torch.randn(2, 2, 3, 3))
            return model.to(memory_format=torch.channels_last)

        for form in (nn.Module.state_dict, nn.Module.named_parameters, lambda net: list(net.parameters())):
            model = build(hvd.rank())
            hvd.broadcast_parameters(form(model), root_rank=1)
            whole = form is nn.Module.state_dict
            assert_close(
                *[list(net.state_dict().values() if whole else net.parameters()) for net in (model, build(1))]
            )

    ranks(3, transport).run(body)


def test_optimizer_state_arrives_with_its_types(ranks):
    def body():
        model = linear().bfloat16()
        adam, stateless = optim.Adam(model.parameters()), optim.SGD(model.parameters(), lr=1 + hvd.rank())
        odd = {
            "text": "ab",
            "none": None,
            "count": 3,
            "exact": torch.tensor([1.001]),
            "seen": torch.tensor(7),
        }
        if hvd.rank() == 1:
            model(torch.ones(2).bfloat16()).backward()
            adam.step()
            adam.state[model.bias] |= odd
            adam.param_groups[0]["betas"] = (0.5, 0.6)
        before = model.weight.clone()
        for optimizer in (adam, stateless):
            hvd.broadcast_optimizer_state(optimizer, root_rank=1)
        assert torch.equal(model.weight, before) and stateless.param_groups[0]["lr"] == 2
        return repr(adam.state_dict())

    (state,) = set(ranks(2).run(body))
    assert "'exact': tensor([1.0010])" in state and "'text': 'ab'" in state and "(0.5, 0.6)" in state


@pytest.mark.parametrize(
    ("sizes", "shape", "options"),
    [
        ([3, 5, 1], (4,), {}),
        ([2, 0, 1], (4, 3, 2), {"momentum": None, "affine": False}),
        ([1, 1, 1], (4,), {"track_running_stats": False}),
    ],
)
def test_sync_batch_norm_equals_batch_norm_on_the_joined_batch(ranks, transport, sizes, shape, options):
    def run(layer, rows):
        for seed in range(2):
            torch.manual_seed(seed)
            x, weights = (100 + torch.randn(sum(sizes), *shape))[rows], torch.randn(sum(sizes), *shape)[rows]
            y = layer(x.requires_grad_())
            (y * weights).sum().backward()
        return y.detach(), x.grad, layer.state_dict(), [param.grad for param in layer.parameters()]

    def body():
        start = sum(sizes[: hvd.rank()])
        return run(hvd.SyncBatchNorm(4, **options), slice(start, start + sizes[hvd.rank()]))

    want = run((nn.BatchNorm1d if len(shape) == 1 else nn.BatchNorm2d)(4, **options), slice(None))
    outputs, gradients, states, own = zip(*ranks(3, transport).run(body), strict=True)
    got = torch.cat(outputs), torch.cat(gradients), states[1], [sum(each) for each in zip(*own, strict=True)]
    assert_close(got, want, rtol=1e-3, atol=1e-3)


def test_what_cannot_be_broadcast_in_place_is_refused(ranks):
    def body():
        state = linear().state_dict()
        hvd.broadcast_parameters({**state, "layer._extra_state": {"any": 1}}, 0)
        for params in ({"model": state}, {**state, "epoch": 3}):
            with pytest.raises(ValueError, match="state_dict"):
                hvd.broadcast_parameters(params, 0)

    ranks(3).run(body)
