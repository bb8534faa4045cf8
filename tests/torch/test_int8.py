"""Compression.int8, in allreduce, in DistributedOptimizer and as a hook of DDP."""

import contextlib
import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import horovod.torch as hvd
import link_bytes
from host_layout import spread_over
from rondel import MismatchError
from rondel.backend.hooks import Int8State, int8_hook

INT8 = hvd.Compression.int8
APART = [[0], [1], [2]]
LAYOUTS = {
    "1+1": (2, "hosts", None),
    "2+1": (3, "hosts", None),
    "2+2": (4, "hosts", None),
    "1+1+1": (3, "gloo", APART),
    "1+2+1": (4, "hosts", [[0], [1, 3], [2]]),
    "GPUs 1+1+1": (3, "nccl", APART),
    "GPUs 2+1": (3, "shared gpu", [[0, 1], [2]]),
}


@pytest.fixture(params=LAYOUTS)
def on_hosts(request, ranks):
    """Calls `function(device)` on the ranks of each layout."""
    size, transport, hosts = LAYOUTS[request.param]
    name = request.param
    return lambda function, *args: ranks(size, transport).run(on_layout, hosts, name, function, *args)


def on_layout(hosts, name, function, *args):
    with spread_over(hosts):
        return function("cuda" if "GPU" in name else "cpu", *args)


def assert_same_bits(results):
    for other in results[1:]:
        assert_close(other, results[0], rtol=0, atol=0, equal_nan=True)


def operands(rank):
    generator = torch.Generator().manual_seed(rank)
    shapes = [(), (0,), (255,), (256,), (3, 1000), (4, 3, 5, 5), (40, 30), (77,), (9, 9), (300,), (130,)]
    tensors = [torch.randn(shape, generator=generator) * 10.0**-index for index, shape in enumerate(shapes)]
    if rank == 0:
        tensors[5], tensors[6] = tensors[5].to(memory_format=torch.channels_last), tensors[6].T.contiguous().T
    tensors[7:] = (
        (tensors[7] * 1e7).half(),
        tensors[8].bfloat16(),
        tensors[9].double(),
        tensors[10] * (1 + 2j),
    )
    return tensors


def test_an_allreduce_of_any_shapes_and_types_is_close_and_the_same_on_all_ranks(on_hosts):
    def body(device):
        tensors = [each.to(device) for each in operands(hvd.rank())]
        with torch.inference_mode():
            copies = [*map(torch.clone, tensors)]
            sums = hvd.grouped_allreduce(copies, op=hvd.Sum, prescale_factor=0.5, compression=INT8)
        return [each.cpu() for each in [*sums, hvd.allreduce(tensors[0], compression=INT8)]]

    results = on_hosts(body)
    assert_same_bits(results)
    columns = [*map(torch.stack, zip(*map(operands, range(len(results))), strict=True))]
    for got, rows in zip(results[0], columns, strict=False):
        step = rows.abs().sum(0).max().item() / 127 if rows.numel() else 0
        assert_close(got, rows.sum(0) / 2, rtol=0, atol=step)
    assert not results[0][4].allclose(columns[4].sum(0) / 2, rtol=1e-4, atol=0)
    assert_close(results[0][-1], columns[0].mean())


def test_one_host_and_integers_stay_exact(ranks):
    def body(values):
        one_host = hvd.add_process_set([0, 1])
        pair = values * 2
        if one_host.included():
            pair = hvd.allreduce(values, op=hvd.Sum, compression=INT8, process_set=one_host)
        hvd.remove_process_set(one_host)
        return pair, hvd.allreduce(torch.arange(1000), op=hvd.Sum, compression=INT8)

    values = torch.rand(1000)
    assert_same_bits([(values * 2, torch.arange(1000) * 3), *ranks(3, "hosts").run(body, values)])


def test_an_allreduce_is_differentiable_and_a_joined_rank_stands_in(ranks):
    def body():
        if hvd.rank() != 1:
            total = hvd.allreduce(x := torch.ones(300, requires_grad=True), op=hvd.Sum, compression=INT8)
            total.sum().backward()
            assert_close((total, x.grad), (torch.full((300,), 2.0),) * 2)
        hvd.join()

    ranks(3, "hosts").run(body)


def test_what_cannot_work_is_refused(ranks):
    def body():
        ones, optimizer = torch.ones(4), torch.optim.SGD(nn.Linear(1, 1).parameters())
        with pytest.raises(ValueError, match=r"needs op=hvd\.Average or op=hvd\.Sum, not Max"):
            hvd.allreduce(ones, op=hvd.Max, compression=INT8)
        with pytest.raises(ValueError, match="not Adasum"):
            hvd.DistributedOptimizer(optimizer, compression=INT8, op=hvd.Adasum)
        with pytest.raises(ValueError, match=r"Use Compression\.fp16 here"):
            hvd.reducescatter(ones, compression=INT8)
        with pytest.raises(MismatchError, match="int8"):
            hvd.allreduce(torch.ones(400), compression=INT8 if hvd.rank() else hvd.Compression.none)
        with pytest.raises(ValueError, match="pass the wrapped model"):
            Int8State(nn.Linear(1, 1))

    ranks(2, "hosts").run(body)


@pytest.mark.parametrize(
    ("size", "hosts", "share"), [(2, None, 1), (4, None, 1), (4, [[0], [1], [2], [3]], 1.5)]
)
def test_a_value_leaves_a_host_as_one_byte(ranks, size, hosts, share):
    """Taken as four hosts, a real one's two ranks send two quarters each to be summed, then their sums."""

    def body():
        tensor, before = torch.ones(4_000_000), link_bytes.sent()
        with spread_over(hosts):
            hvd.allreduce(tensor, compression=INT8)
        hvd.barrier()
        return (link_bytes.sent() - before) / tensor.numel()

    assert ranks(size, "hosts").run(body) == pytest.approx([share] * size, rel=0.1)


class Slopes(nn.Module):
    """Its gradient is its input."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(size) for size in (1000, 300, 700))

    def forward(self, slopes):
        return sum(
            (part * slope).sum()
            for part, slope in zip(self.parts, slopes.split([1000, 300, 700]), strict=True)
        )

    def weights(self):
        return torch.cat([*self.parts]).detach().cpu()


def slopes(rank):
    """Most are under half a step of their block, so without feedback they would never arrive."""
    values = torch.rand(2000, generator=torch.Generator().manual_seed(rank)) / 1000
    values[::100] = 1
    return values


@contextlib.contextmanager
def training(door, device):
    """The model, what is called on a batch, the optimizer, and what holds the rounding errors."""
    model = Slopes().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    if door == "hvd":
        optimizer = hvd.DistributedOptimizer(optimizer, compression=INT8)
        yield model, model, optimizer, optimizer
        return
    dist.init_process_group("rondel")
    try:
        wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.002)
        wrapped.register_comm_hook(state := Int8State(wrapped), int8_hook)
        yield model, wrapped, optimizer, state
    finally:
        dist.destroy_process_group()


def train(forward, optimizer, device, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        forward(slopes(hvd.rank()).to(device)).backward()
        optimizer.step()


@pytest.fixture(params=["hvd", "DDP"])
def door(request):
    return request.param


def test_rounding_errors_do_not_add_up_over_steps(on_hosts, door):
    def body(device):
        with training(door, device) as (model, forward, optimizer, _):
            train(forward, optimizer, device, 1)
            first = model.weights()
            train(forward, optimizer, device, 23)
            return first, model.weights()

    results = on_hosts(body)
    assert_same_bits(results)
    want = -torch.stack([*map(slopes, range(len(results)))]).mean(0)
    assert (results[0][0] == 0).float().mean() > 0.9 and (24 * want).abs().median() > 1 / 127
    assert_close(results[0][1], 24 * want, rtol=0, atol=1 / 127)


@pytest.mark.parametrize("overflow", [torch.inf, torch.nan])
def test_an_overflow_on_one_rank_skips_the_step_on_all_and_leaves_no_trace(ranks, door, overflow):
    def body():
        with training(door, "cpu") as (model, forward, optimizer, _):
            scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
            for step in range(5):
                batch = slopes(hvd.rank()) * (1e30 if step == 2 else 1)
                batch[1100] = overflow if step == 2 and hvd.rank() == 1 else 1
                optimizer.zero_grad()
                scaler.scale(forward(batch)).backward()
                scaler.step(optimizer)
                scaler.update()
            return model.weights(), scaler.get_scale()

    results = ranks(3, "hosts").run(body)
    assert_same_bits(results)
    assert_close(results[0], (-4 * torch.stack([*map(slopes, range(3))]).mean(0), 2.0), rtol=0, atol=1 / 127)


def test_a_rollback_repeats_to_the_bit_and_a_sync_leaves_each_rank_its_own_errors(ranks, door):
    def body():
        with training(door, "cpu") as (model, forward, optimizer, holder):
            state = hvd.elastic.TorchState(model, holder=holder)
            train(forward, optimizer, "cpu", 5)
            state.commit()
            found = []
            for disturb in (lambda: None, state.restore, lambda: (state.restore(), state.sync())):
                disturb()
                train(forward, optimizer, "cpu", 4)
                found.append(model.weights())
            return found

    assert_same_bits([weights for found in ranks(4, "hosts").run(body) for weights in found])


def test_a_parameter_that_sits_out_keeps_its_errors_and_no_more_memory(ranks):
    def body():
        with training("hvd", "cpu") as (model, forward, optimizer, _):
            train(forward, optimizer, "cpu", 1)
            before = optimizer.state_dict()["int8"]["errors"][1].clone()
            train(lambda _: model.parts[0].sum(), optimizer, "cpu", 2)
            after = optimizer.state_dict()["int8"]["errors"][1]
            assert before.any() and after.equal(before) and after.untyped_storage().nbytes() == after.nbytes

    ranks(2, "hosts").run(body)


@pytest.mark.parametrize("size", [2, 3])
def test_steps_leave_no_tensors_to_the_garbage_collector(ranks, door, size):
    def body():
        with training(door, "cpu") as (_, forward, optimizer, _):
            train(forward, optimizer, "cpu", 2)
            gc.collect()
            gc.set_debug(gc.DEBUG_SAVEALL)
            train(forward, optimizer, "cpu", 3)
            gc.collect()
            gc.set_debug(0)
            left, gc.garbage[:] = sum(type(each) is torch.Tensor for each in gc.garbage), []
            return left

    assert ranks(size, "hosts").run(body) == [0] * size


def test_a_state_of_another_model_or_a_later_release_is_refused(ranks):
    def body():
        with training("hvd", "cpu") as (_, forward, optimizer, _):
            train(forward, optimizer, "cpu", 1)
            saved = copy.deepcopy(optimizer.state_dict())
            torch.optim.SGD(Slopes().parameters()).load_state_dict(saved)
            saved["int8"]["errors"][0] = torch.ones(3)
            with pytest.raises(ValueError, match="of another model: parameter 0"):
                optimizer.load_state_dict(saved)
            saved["int8"]["version"] += 1
            with pytest.raises(ValueError, match="later release"):
                optimizer.load_state_dict(saved)

    ranks(2, "hosts").run(body)
