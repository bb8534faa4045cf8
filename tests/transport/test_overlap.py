"""Gradients travel while the backward pass runs, and that changes no result. See also tests/torch."""

import contextlib
import time

import pytest
import torch
from torch.testing import assert_close

import horovod.torch as hvd
from rondel.runtime import job
from rondel.torch import grad_state


def chain(count=3):
    """Backward reaches the parameters last to first, and each gets the loss's factor as its gradient."""
    params = [torch.zeros(16, requires_grad=True) for _ in range(count)]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(params, 1))

    def backward(factor, between=lambda _: None):
        (start := params[0] * 1).register_hook(between)
        (sum(params[1:], start) * factor).sum().backward()

    return params, optimizer, backward


def settle(_=None):
    deadline = time.monotonic() + 60
    while job.current.engine.pending.calls and time.monotonic() < deadline:
        time.sleep(0.001)


def gradients(params):
    return [param.grad[0].item() for param in params]


def test_a_gradient_is_reduced_before_the_pass_ends_and_only_once(ranks):
    def body():
        params, optimizer, backward = chain()
        seen, transport = [], job.current.group().transport(torch.device("cpu"))
        allreduce, sent = transport.allreduce, []
        transport.allreduce = lambda sources, *rest: (sent.extend(sources), allreduce(sources, *rest))

        def look(_):
            settle()
            seen.extend([grad_state.of(params[2]).spare[0].item(), params[2].grad[0].item()])

        backward(hvd.rank(), look)
        optimizer.step()
        del transport.allreduce
        return seen, gradients(params), len(sent)

    assert ranks(3, "hosts").run(body) == [([1, rank], [1, 1, 1], 3) for rank in range(3)]


def test_a_write_on_one_rank_after_the_early_start_counts(ranks):
    def body():
        params, _optimizer, backward = chain()

        def write(_):
            settle()
            if hvd.rank() == 2:
                params[2].grad += 3

        params[1].register_post_accumulate_grad_hook(lambda param: (settle(), param.grad.data.mul_(4))[0])
        backward(hvd.rank(), write)
        return gradients(params)

    assert ranks(3, "hosts").run(body) == [[1, 4, 2]] * 3


@pytest.mark.parametrize("clear", ["optimizer", "by hand"])
def test_a_pass_that_raises_on_one_rank_and_is_repeated_leaves_no_trace(ranks, clear):
    def body():
        params, optimizer, backward = chain()

        def fail(_):
            settle()
            raise MemoryError

        if hvd.rank() == 1:
            with contextlib.suppress(MemoryError):
                backward(100, fail)
            for param in params:
                param.grad = None
            if clear == "optimizer":
                optimizer.zero_grad()
        backward(hvd.rank())
        optimizer.step()
        return gradients(params), len(job.current.engine.pending.calls)

    assert ranks(3, "hosts").run(body) == [([1, 1, 1], 0)] * 3


def test_gradients_that_the_script_keeps_or_views_stay_its_own(ranks):
    def body():
        params, optimizer, backward = chain()
        kept = []
        for step in range(1, 4):
            optimizer.zero_grad()
            backward(step * hvd.rank())
            optimizer.step()
            kept.append(params[step % 2].grad.detach())
        assert_close(torch.stack(kept), torch.arange(1.0, 4)[:, None].expand(3, 16))
        whole = torch.zeros(3, 16)
        for param, row in zip(params, whole, strict=True):
            param.grad = row.data
        backward(hvd.rank())
        assert_close(whole, torch.ones(3, 16))

    ranks(3, "hosts").run(body)


def test_one_host_sends_no_buckets_and_keeps_no_spares(ranks):
    def body():
        params, _optimizer, backward = chain()
        backward(hvd.rank())
        return gradients(params), [grad_state.of(param).spare for param in params]

    assert ranks(3).run(body) == [([1, 1, 1], [None] * 3)] * 3


def test_two_hosts_swap_buckets_in_the_background_and_repeat_to_the_bit(ranks):
    def run():
        torch.manual_seed(0)
        model = torch.nn.Sequential(*[torch.nn.Linear(600, 600) for _ in range(4)])
        optimizer, started = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1)), []

        def look(_):
            settle()
            hvd.allreduce(torch.ones(100_000))  # it passes the swaps that nobody has waited for
            started.append(all(bucket.swap for bucket in optimizer._stepper.hook.buckets._offered))

        batches = torch.randn(2, 3, 600)
        losses = [model(batch).square().mean() / 2 for batch in batches]
        want = [torch.autograd.grad(loss, [*model.parameters()]) for loss in losses]
        (hidden := model[0](batches[hvd.rank()])).register_hook(look)
        model[1:](hidden).square().mean().backward()
        for param, *halves in zip(model.parameters(), *want, strict=True):
            assert torch.equal(param.grad, sum(halves))
        return started

    assert ranks(2, "hosts").run(run) == [[True]] * 2
