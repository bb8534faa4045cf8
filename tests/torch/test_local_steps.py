"""LocalStepsOptimizer, against one process that keeps a model for each host."""

import copy
import functools
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import horovod.torch as hvd
import link_bytes
from host_layout import spread_over
from rondel import MismatchError

STEPS = 4
INT8 = hvd.Compression.int8


def make(seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def loss(model, rank, step):
    inputs = torch.randn(6, 5, generator=torch.Generator().manual_seed(100 * rank + step)) + rank
    inputs = inputs.to(model[0].weight)
    return (model(inputs) - inputs[:, :2]).square().mean()


def schedule(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.7)


def values(model):
    return {name: value.cpu().clone() for name, value in model.state_dict().items()}


@torch.no_grad()
def mean(tensors):
    return torch.stack([*tensors]).double().mean(0).to(tensors[0].dtype)


def oracle(hosts, count, overlap=0, skipped=()):
    """Rank 0's model after `count` steps and a synchronize."""
    models, optimizers = zip(*[make() for host in hosts for _ in host], strict=True)
    schedulers, params = [*map(schedule, optimizers)], [[*model.parameters()] for model in models]
    anchors = [param.detach().clone() for param in params[0]]
    outer, sent = torch.optim.SGD(anchors, 1.0, momentum=0.5, nesterov=True), []

    def send():
        sent[:] = [[param.detach().clone() for param in own] for own in params]
        for buffers in zip(*[model.buffers() for model in models], strict=True):
            average = mean(buffers)
            for buffer in buffers:
                buffer.copy_(average)

    @torch.no_grad()
    def merge():
        if sent:
            for anchor, *everyone in zip(anchors, *sent, strict=True):
                anchor.grad = anchor - mean(everyone)
            outer.step()
            for own, before in zip(params, sent, strict=True):
                for param, old, anchor in zip(own, before, anchors, strict=True):
                    param += anchor - old
            sent.clear()

    for step in range(count):
        for rank, model in enumerate(models):
            model.zero_grad()
            loss(model, rank, step).backward()
        for host in hosts:
            for alike in zip(*[params[rank] for rank in host], strict=True):
                average = mean([param.grad for param in alike])
                for param in alike:
                    param.grad = None if (host[0], step) in skipped else average.clone()
        for model, optimizer, scheduler in zip(models, optimizers, schedulers, strict=True):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
        if (step + 1) % STEPS == 0:
            send()
        if (step + 1) % STEPS == overlap:
            merge()
    merge()
    if count % STEPS:
        send()
        merge()
    return values(models[0])


class Run:
    def __init__(self, device="cpu", seed=0, **options):
        self.model, plain = make(seed)
        self.optimizer = hvd.LocalStepsOptimizer(plain, STEPS, model=self.model.to(device), **options)
        self.scheduler = schedule(self.optimizer)

    def train(self, *steps):
        for step in range(*steps):
            self.optimizer.zero_grad()
            loss(self.model, hvd.rank(), step).backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.scheduler.step()
        return values(self.model)

    def finish(self):
        self.optimizer.synchronize()
        return values(self.model)


def assert_same_bits(results):
    for other in results[1:]:
        assert_close(other, results[0], rtol=0, atol=0)


@pytest.mark.parametrize(("count", "overlap"), [(8, 0), (10, 0), (8, 2), (9, 3), (11, 1)])
@pytest.mark.parametrize(
    ("size", "transport", "hosts"),
    [
        (2, "hosts", None),
        (3, "hosts", None),
        (3, "shm", None),
        (3, "gloo", [[0], [1], [2]]),
        (3, "nccl", [[0, 2], [1]]),
    ],
)
def test_hosts_train_alone_and_then_combine_as_in_diloco(ranks, size, transport, hosts, count, overlap):
    def body():
        with spread_over(hosts) as layout:
            run = Run("cuda" if transport == "nccl" else "cpu", overlap=overlap)
            run.train(count)
            return layout, run.finish(), run.finish()

    layouts, results, again = zip(*ranks(size, transport).run(body), strict=True)
    assert_same_bits(results + again)
    assert_close(results[0], oracle(layouts[0], count, overlap), rtol=1e-4, atol=1e-5)


def test_a_host_is_equal_after_each_step_and_all_are_after_each_round(ranks):
    def body():
        run = Run()
        return run.train(3), run.train(3, 4)

    within, after = zip(*ranks(4, "hosts").run(body), strict=True)
    first, second, third, _ = (each["0.weight"] for each in within)
    assert first.equal(second) and not first.equal(third)
    assert_same_bits(after)


@pytest.mark.parametrize("overlap", [0, 2])
@pytest.mark.parametrize("compression", [INT8, hvd.Compression.fp16])
def test_compressed_changes_give_nearly_the_same_weights(ranks, compression, overlap):
    def body():
        run = Run(compression=compression, overlap=overlap)
        run.train(14)
        return run.finish()

    results, want = ranks(3, "hosts").run(body), oracle([[0, 1], [2]], 14, overlap)
    assert_same_bits(results)
    assert_close(results[0], want, rtol=0, atol=0.01)
    assert not results[0]["0.weight"].allclose(want["0.weight"], rtol=0, atol=1e-5)


def test_only_what_has_changed_crosses_hosts_once_a_round(ranks):
    def body():
        trained, frozen = (nn.Parameter(torch.full((1_000_000,), 0.1)) for _ in range(2))
        model = nn.Module()
        model.mask = nn.Buffer(torch.full((1_000_000,), -torch.inf))
        plain, before = torch.optim.SGD([trained, frozen], 0.1), link_bytes.sent()
        optimizer = hvd.LocalStepsOptimizer(plain, STEPS, model=model, compression=INT8)
        for _ in range(2 * STEPS):
            optimizer.zero_grad()
            trained.sum().backward()
            optimizer.step()
        hvd.barrier()
        return (link_bytes.sent() - before) / trained.numel()

    assert ranks(4, "hosts").run(body) == pytest.approx([2] * 4, rel=0.15)


@pytest.mark.parametrize("unscale", [False, True])
def test_a_step_that_one_host_skips_for_an_overflow_still_counts(ranks, unscale):
    def body():
        run, scaler = Run(), torch.amp.GradScaler("cpu", init_scale=8.0)
        for step in range(8):
            run.optimizer.zero_grad()
            factor = torch.inf if (hvd.rank(), step) == (1, 3) else 1
            scaler.scale(loss(run.model, hvd.rank(), step) * factor).backward()
            if unscale:
                scaler.unscale_(run.optimizer)
            nn.utils.clip_grad_norm_(run.model.parameters(), 1.0 if unscale else scaler.get_scale())
            scaler.step(run.optimizer)
            scaler.update()
            run.scheduler.step()
            hvd.allreduce(torch.ones(1))  # a host that fell behind would wait here, and the other in step()
        return values(run.model), scaler.get_scale()

    results, scales = zip(*ranks(3, "hosts").run(body), strict=True)
    assert scales == (4, 4, 8)
    assert_same_bits(results)
    assert_close(results[0], oracle([[0, 1], [2]], 8, skipped=[(0, 3)]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("at", [0, 3, 8, 9])
def test_a_rollback_repeats_to_the_bit_even_with_an_exchange_under_way(ranks, at):
    def body():
        run = Run(compression=INT8, overlap=2)
        state = hvd.elastic.TorchState(run.model, run.optimizer, scheduler=run.scheduler)
        run.train(at)
        state.commit()
        run.train(at, 13)
        first = run.finish()
        state.restore()
        run.train(at, 13)
        second = run.finish()
        state.restore()
        run.train(at, 12)
        state.sync()  # rank 0 keeps its transfers, and the others load a state
        run.train(12, 15)
        return first, second, run.finish()

    first, second, synced = zip(*ranks(3, "hosts").run(body), strict=True)
    assert_same_bits(first + second)
    assert_same_bits(synced)


def test_rank_0s_weights_are_the_start_and_parameters_can_be_added(ranks):
    def body():
        run = Run(seed=hvd.rank(), outer=functools.partial(torch.optim.SGD, lr=1.0))
        start = run.finish()
        run.train(2)
        run.optimizer.add_param_group({"params": [extra := nn.Parameter(torch.tensor(1.0 + hvd.rank()))]})
        for _ in range(STEPS):
            run.optimizer.zero_grad()
            (extra * hvd.rank()).backward()  # on rank 0 it does not change
            run.optimizer.step()
            run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))
        return start, run.finish(), extra.item()

    starts, ends, extras = zip(*ranks(2, "hosts").run(body), strict=True)
    assert_same_bits([values(make()[0]), *starts])
    assert_same_bits(ends)
    assert extras == pytest.approx([1 - 0.1 * (1 + 1.9 + 2.71 + 3.439) / 2] * 2)


@pytest.mark.parametrize("overlap", [0, 2])
def test_weights_that_are_loaded_after_a_synchronize_are_no_progress(ranks, overlap):
    def body():
        run = Run(overlap=overlap)
        run.optimizer.add_param_group({"params": [code := nn.Parameter(torch.tensor(2**40 + 1), False)]})
        run.train(6)
        run.finish()
        run.model.load_state_dict(make(seed=7 + hvd.rank())[0].state_dict())
        return run.finish(), code.item()

    assert_same_bits([(values(make(seed=7)[0]), 2**40 + 1), *ranks(2, "hosts").run(body)])


def test_a_sharded_model_is_refused(ranks):
    def body():
        from torch.distributed.fsdp import fully_shard

        torch.distributed.init_process_group("rondel")
        with pytest.raises(ValueError, match="Do not shard"):
            hvd.LocalStepsOptimizer(torch.optim.SGD(fully_shard(nn.Linear(4, 4)).parameters()))
        torch.distributed.destroy_process_group()

    ranks(2, "hosts").run(body)


def test_low_precision_weights_end_equal(ranks):
    def body():
        run = Run(torch.bfloat16, compression=INT8, overlap=1)
        run.train(10)
        return run.finish()

    results = ranks(3, "hosts").run(body)
    assert_same_bits(results)
    assert_close(results[0], oracle([[0, 1], [2]], 10, 1), rtol=0.1, atol=0.05, check_dtype=False)


def test_ranks_that_end_a_round_at_different_steps_are_told(ranks):
    def body():
        run = Run()
        run.train(1 + hvd.rank())
        with pytest.raises(MismatchError, match=r"(?s)steps.1.*steps.2"):
            run.finish()

    ranks(2, "hosts").run(body)


def test_bad_arguments_and_states_are_refused(ranks):
    def body():
        model, plain = make()
        for options, text in [
            ({"steps": 0}, "steps must be"),
            ({"steps": 2.5}, "steps must be"),
            ({"overlap": True}, "from 0 to 31"),
            ({"steps": 4, "overlap": 4}, "from 0 to 3"),
            ({"outer": plain}, "outer must make an optimizer"),
            ({"model": model.buffers()}, "model must be"),
            ({"compression": "int8"}, "compression must be"),
        ]:
            with pytest.raises(ValueError, match=text):
                hvd.LocalStepsOptimizer(plain, **options)
        with pytest.raises(ValueError, match="takes the place of DistributedOptimizer"):
            hvd.LocalStepsOptimizer(hvd.DistributedOptimizer(plain))
        with pytest.raises(ValueError, match="Do not wrap it"):
            hvd.DistributedOptimizer(hvd.LocalStepsOptimizer(plain))
        with pytest.raises(ValueError, match="not a Sequential"):
            hvd.LocalStepsOptimizer(model)
        with pytest.raises(ValueError, match="outer must return an optimizer, not None"):
            Run(outer=lambda _: None).train(1)
        run = Run()
        run.train(1)
        with pytest.raises(NotImplementedError, match="ends a round"):
            run.optimizer.skip_synchronize()
        saved = run.optimizer.state_dict()
        saved["local_steps"]["anchors"].reverse()
        with pytest.raises(ValueError, match="of another model"):
            run.optimizer.load_state_dict(saved)
        saved["local_steps"]["version"] += 1
        with pytest.raises(ValueError, match="later release"):
            run.optimizer.load_state_dict(saved)

    ranks(2, "hosts").run(body)


def test_a_stored_state_of_version_1_goes_on_as_it_did(ranks):
    """Two hosts' states from step 9, with an exchange under way, and their weights at step 14."""

    def body(stored):
        run = Run(compression=INT8, overlap=2)
        for name in ("model", "optimizer", "scheduler"):
            getattr(run, name).load_state_dict(stored["ranks"][hvd.rank()][name])
        run.train(9, 14)
        return run.finish()

    stored = torch.load(Path(__file__).with_name("local_steps_v1.pt"))
    assert stored["ranks"][1]["optimizer"]["local_steps"]["int8"]["errors"]
    for got in ranks(2, "hosts").run(body, stored):
        assert_close(got, stored["end"], rtol=0, atol=0.002)
