import copy
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import rondel.cpu

KINDS = [partial(optim.SGD, momentum=0.9, weight_decay=0.1), optim.Adam, optim.AdamW, optim.Adagrad]


@pytest.fixture
def fused_calls(monkeypatch):
    calls = []
    for name in ("_fused_sgd_", "_fused_adam_", "_fused_adamw_", "_fused_adagrad_"):
        real = getattr(torch, name)
        monkeypatch.setattr(torch, name, lambda *a, real=real, **k: calls.append(1) or real(*a, **k))
    return calls


def pair(kind):
    torch.manual_seed(0)
    models = [model := nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5)), copy.deepcopy(model)]
    plain, tuned = ((each, kind(each.parameters(), lr=0.01)) for each in models)
    return plain, rondel.cpu.optimize(*tuned, choice=["fused_optimizer"])


def backward(model, optimizer):
    optimizer.zero_grad()
    (loss := model(torch.eye(5)).sin().sum()).backward()
    return loss


@pytest.mark.parametrize("kind", KINDS)
def test_checkpoints_neither_carry_nor_undo_the_choice(kind, fused_calls):
    plain, tuned = pair(kind)
    for _ in range(3):
        for model, optimizer in (plain, tuned):
            backward(model, optimizer)
            optimizer.step()
            assert optimizer.step(partial(backward, model, optimizer)) is not None
        assert tuned[1].state_dict()["param_groups"] == plain[1].state_dict()["param_groups"]
        assert_close(tuned[1].state_dict()["state"], plain[1].state_dict()["state"])
        tuned[1].load_state_dict(copy.deepcopy(plain[1].state_dict()))
    assert_close(tuned[0].state_dict(), plain[0].state_dict())
    assert len(fused_calls) == 6


@pytest.mark.parametrize("kind", KINDS)
def test_late_gradients_and_odd_layouts_give_the_plain_result(kind):
    plain, tuned = pair(kind)
    for model, optimizer in (plain, tuned):
        for step in range(4):
            model[0].requires_grad_(step > 0)
            backward(model, optimizer)
            if step == 2:
                model[1].weight.grad = model[1].weight.grad.t().contiguous().t()
            optimizer.step()
    assert_close(tuned[0].state_dict(), plain[0].state_dict())


def test_autograd_still_notices_weights_that_a_step_has_changed():
    model, optimizer = pair(optim.Adam)[1]
    (loss := model(torch.eye(5)).sum()).backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_empty_choice_undoes_fusing_and_a_copy_is_plain(fused_calls):
    model, optimizer = pair(optim.Adam)[1]
    twins = copy.deepcopy((model, optimizer))
    for each in twins, rondel.cpu.optimize(model, optimizer, choice=[]):
        backward(*each)
        each[1].step()
    assert not fused_calls


def test_the_users_own_setting_and_own_class_are_left_alone(fused_calls):
    class Own(optim.Adam):
        pass

    for kind in (partial(optim.Adam, fused=False), partial(optim.Adam, foreach=True), Own, optim.RMSprop):
        model, optimizer = pair(kind)[1]
        backward(model, optimizer)
        optimizer.step()
    assert not fused_calls
