"""States, checkpoints and broadcasts give the same results whatever torch's global settings are."""

import contextlib
import os
from unittest import mock

import pytest
import torch

import horovod.torch as hvd


@contextlib.contextmanager
def changed(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


SETTINGS = {
    "default device": lambda: changed(torch.set_default_device, "meta", None),
    "default dtype": lambda: changed(torch.set_default_dtype, torch.float64, torch.float32),
    "deterministic": lambda: changed(torch.use_deterministic_algorithms, True, False),
    "inference mode": torch.inference_mode,
    "no grad": torch.no_grad,
    "autocast": lambda: torch.autocast("cpu"),
}


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(6.0).view(3, 2)).square().sum().backward()
    optimizer.step()


def build(seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1 + seed))
    step(model, optimizer)
    return model, optimizer, {"dense": torch.ones(2) + seed, "sparse": (torch.eye(2) + seed).to_sparse()}


def go_on(model, optimizer, values):
    """Raises for a tensor that was made in inference mode."""
    optimizer.param_groups[0]["lr"].mul_(0.5)
    step(model, optimizer)
    return model.state_dict(), values["dense"].add_(1), values["sparse"].mul_(2).to_dense()


def broadcast(setting, _):
    model, optimizer, values = build(hvd.rank())
    with setting():
        hvd.broadcast_parameters(model.state_dict(), 0)
        hvd.broadcast_parameters(model.named_parameters(), 0)
        hvd.broadcast_optimizer_state(optimizer, 0)
        values = hvd.allgather_object(hvd.broadcast_object(values))[1]
    return go_on(model, optimizer, values)


def roll_back(setting, _):
    model, optimizer, values = build(hvd.rank())
    with setting():
        state = hvd.elastic.TorchState(model, optimizer, values=values)
        state.sync()
        state.commit()
    go_on(model, optimizer, values)
    with setting():
        state.restore()
    return go_on(model, optimizer, values)


def resume(setting, directory):
    for seed in (0, 1):
        model, optimizer, values = build(seed)
        with setting(), mock.patch.dict(os.environ, RONDEL_CHECKPOINT_DIR=str(directory)):
            state = hvd.elastic.TorchState(model, optimizer, values=values)
            state._state_number = 1  # as in a new process
            hvd.elastic.run(hvd.elastic.State.commit)(state)
    return go_on(model, optimizer, values)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("way", [broadcast, roll_back, resume])
def test_training_goes_on_from_rank_0s_state(ranks, tmp_path, way, setting):
    want = go_on(*build(0))
    for got in ranks(2).run(way, SETTINGS[setting], tmp_path):
        torch.testing.assert_close(got, want)
