"""States and the sampler, in a job of one rank."""

import argparse
import math
import os
import random
import signal
import sys
import threading
import time
from collections import deque

import pytest
import torch

import horovod.torch as hvd
from horovod.common.elastic import ObjectState, State, run_fn
from horovod.common.exceptions import HostsUpdatedInterrupt
from horovod.torch.elastic.sampler import ElasticSampler
from horovod.torch.elastic.state import StateHandler, get_handler_registry, set_handler_registry
from rondel.data import Loader
from rondel.elastic import checkpoint, reading, world
from rondel.errors import DeadlockError, MismatchError, PeerError
from rondel.torch.elastic import CheckpointError


@pytest.fixture(autouse=True, scope="module")
def _alone():
    hvd.init()
    yield
    hvd.shutdown()


def test_restore_undoes_all_since_the_commit_in_the_scripts_own_objects():
    model, history, lock = torch.nn.Linear(2, 1), [], threading.Lock()
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])
    state = hvd.elastic.TorchState(model, optimizer, schedule=schedule, history=history, step=0, lock=lock)

    def step():
        model(torch.ones(2)).backward()
        optimizer.step()
        schedule.step()
        state.step += 1
        history.append(state.step)
        return model.weight.tolist(), optimizer.param_groups[0]["lr"], list(history)

    step()
    optimizer.zero_grad()
    state.commit()
    wanted = step()
    for _ in range(2):
        state.restore()
        assert step() == wanted
    assert state.history is history and state.schedule is schedule and state.lock is lock


def test_a_resume_writes_neither_to_the_model_through_an_alias_nor_to_the_scripts_arguments():
    model, args, recent = torch.nn.Linear(1, 1, bias=False), argparse.Namespace(epochs=5), deque([0])
    aliases = {"mean": model.weight.detach(), "array": model.weight.detach().numpy(), "best": [model.weight]}
    state = hvd.elastic.TorchState(model, args=args, recent=recent, **aliases)
    other = torch.ones(1, 1)
    saved = {"mean": other, "array": other.numpy(), "best": [torch.nn.Parameter(other)], "recent": deque([1])}
    state._load({"model": {"weight": other * 3}, "args": argparse.Namespace(epochs=3), **saved})
    state.sync()
    assert model.weight == 3 and state.mean == state.best[0] == 1 and state.array == 1
    assert (args.epochs, state.args.epochs) == (5, 3)
    assert state.recent is recent and recent == deque([1])


def test_a_rollback_writes_to_no_view_and_parts_two_names_for_one_tensor():
    rows, both = torch.zeros(2, 1), torch.zeros(1)
    state = hvd.elastic.TorchState(row=rows[0], array=rows.numpy()[1], first=both, second=both)
    rows += 1
    state.restore()
    state.first += 1
    assert rows.tolist() == [[1], [1]] and state.row == state.array == state.second == 0


def test_tensors_that_an_optimizer_trains_stay_the_same_objects_at_any_depth():
    weights = {"layers": [(torch.nn.Parameter(torch.ones(1)),)], "scale": torch.ones(1, requires_grad=True)}
    optimizer = torch.optim.SGD([weights["layers"][0][0], weights["scale"]], 0.25)
    state = hvd.elastic.TorchState(optimizer=optimizer, weights=weights)
    for before in state.sync, state.restore:
        before()
        (weights["layers"][0][0] + weights["scale"]).backward()
        optimizer.step()
        assert weights["layers"][0][0] == weights["scale"] == 0.75


def test_a_commit_in_inference_mode_does_not_spoil_the_next():
    state = hvd.elastic.TorchState(best=None)
    for number in 1, 2:
        state.best = torch.tensor(number)
        with torch.inference_mode(number == 1):
            state.commit()
    state.best = None
    state.restore()
    assert state.best == 2


def test_a_sync_that_fails_halfway_leaves_the_last_commit_whole():
    class Lost(torch.nn.Module):
        def state_dict(self):
            if model.bias:
                raise PeerError
            return {}

    model = torch.nn.Linear(1, 1)
    model.bias.data.zero_()
    state = hvd.elastic.TorchState(model, synced_later=Lost())
    model.bias.data += 1  # as from a rank 0 that is a commit ahead
    with pytest.raises(PeerError):
        state.sync()
    state.restore()
    assert model.bias == 0


@pytest.mark.parametrize("early", [True, False], ids=["before the state is made", "after"])
def test_a_look_at_the_first_batch_costs_the_first_epoch_nothing(early):
    loader = Loader(range(6), 2, shuffle=False)
    state = None if early else hvd.elastic.TorchState(loader=loader)
    next(iter(loader))
    seen = hvd.elastic.run(lambda state: list(state.loader))(state or hvd.elastic.TorchState(loader=loader))
    assert torch.cat(seen).tolist() == list(range(6))


def test_a_reset_that_fails_is_tried_again():
    def reset():
        hvd.shutdown()
        if resets.pop():
            raise hvd.HorovodInternalError
        hvd.init()

    def train(state):
        if resets:
            raise hvd.HorovodInternalError
        return list(state.sampler)

    resets = [False, True]
    assert run_fn(train, reset)(hvd.elastic.TorchState(sampler=ElasticSampler(range(2), False))) == [0, 1]


def test_a_forked_child_that_exits_does_not_wait_for_its_parents_writer(tmp_path, monkeypatch):
    def train(state):
        state.commit()
        if not (child := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            sys.exit()
        status = os.waitpid(child, 0)[1]
        go.set()
        return status

    go, parent = threading.Event(), os.getpid()
    monkeypatch.setattr(checkpoint, "write", lambda *_: go.wait(60))
    monkeypatch.setenv("RONDEL_CHECKPOINT_DIR", str(tmp_path))
    try:
        assert hvd.elastic.run(train)(hvd.elastic.TorchState()) == 0
    finally:
        if os.getpid() != parent:
            os._exit(0)


def test_sigterm_ends_a_child_that_is_forked_after_an_inner_state_has_trained(tmp_path, monkeypatch):
    def train(state):
        hvd.elastic.run(State.commit)(hvd.elastic.TorchState())
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    monkeypatch.setenv("RONDEL_CHECKPOINT_DIR", str(tmp_path))
    assert hvd.elastic.run(train)(hvd.elastic.TorchState()) == -signal.SIGTERM


def test_assigning_swaps_an_object_and_sync_takes_the_saved_values():
    state = hvd.elastic.TorchState(torch.nn.Linear(2, 1), epoch=1)
    state.model = other = torch.nn.Linear(3, 1)
    before, state.epoch = other.weight.tolist(), 2
    other.weight.data += 1
    state.sync()
    assert state.epoch == 1 and other.weight.tolist() != before
    state.model = other
    other.weight.data.zero_()
    state.restore()
    assert other.weight.abs().sum() > 0


def test_the_first_handler_in_the_registry_wins():
    calls = []

    class Mine(StateHandler):
        def save(self):
            calls.append(self.value)

    before, model = get_handler_registry(), torch.nn.Linear(1, 1)
    set_handler_registry([(torch.nn.Linear, Mine), *before])
    try:
        hvd.elastic.TorchState(net=model).commit()
    finally:
        set_handler_registry(before)
    assert calls == [model]


def test_the_wrapper_restores_resets_and_syncs_as_each_interruption_needs():
    calls = []

    class Logged(State):
        save, restore, sync, reset = (
            lambda _, n=n: calls.append(n) for n in ("save", "restore", "sync", "reset")
        )

    def train(state, step):
        match next(step):
            case 0:
                raise hvd.HorovodInternalError
            case 3:
                return "done"
            case update:
                state.on_hosts_updated(update, update)
                state.check_host_updates()

    state = Logged(hvd.broadcast_object, hvd.rank)
    state.register_reset_callbacks([lambda: calls.append("callback")])
    assert run_fn(train, lambda: calls.append("init"))(state, iter(range(4))) == "done"
    reset = ["init", "reset", "callback"]
    assert calls == ["sync", "restore", *reset, "sync", "save", *reset, "save", *reset, "sync"]
    state.on_hosts_updated(3, 1)
    with pytest.raises(HostsUpdatedInterrupt) as caught:
        state.commit()
    assert caught.value.skip_sync


@pytest.mark.parametrize(
    ("error", "tries"),
    [(MismatchError, 1), (DeadlockError, 1), (PeerError, 1), (hvd.HorovodInternalError, 21)],
)
def test_an_error_that_would_come_again_ends_the_loop(error, tries):
    def train(state):
        calls.append(1)
        raise error

    calls = []
    with pytest.raises(error):
        run_fn(train, lambda: None)(ObjectState(hvd.broadcast_object, hvd.rank))
    assert len(calls) == tries


@pytest.mark.parametrize(
    ("state", "said"),
    [
        (
            lambda: hvd.elastic.TorchState(log={"to": [print]}),
            r"state.log\['to'\]\[0\] is a builtin_function",
        ),
        (lambda: State(hvd.broadcast_object, hvd.rank), "cannot hold a State"),
    ],
)
def test_what_a_checkpoint_cannot_hold_is_refused_before_any_training(state, said, tmp_path, monkeypatch):
    monkeypatch.setenv("RONDEL_CHECKPOINT_DIR", str(tmp_path))
    with pytest.raises(CheckpointError, match=said):
        hvd.elastic.run(pytest.fail)(state())


def test_a_subclass_is_told_that_what_it_saves_itself_is_in_no_checkpoint(tmp_path, monkeypatch, capfd):
    class Inheriting(hvd.elastic.TorchState):
        pass

    class Saving(hvd.elastic.TorchState):
        def save(self):
            self._saved = self._checkpointer = "names that are free for the script"
            super().save()

    monkeypatch.setenv("RONDEL_CHECKPOINT_DIR", str(tmp_path))
    for kind in (Inheriting, Saving):
        hvd.elastic.run(State.commit)(kind(step=0))
        assert (f"keywords of this {kind.__name__}" in capfd.readouterr().err) == (kind is Saving)


def test_buffers_that_have_changed_shape_or_were_none_roll_back_and_resume():
    def build():
        model = torch.nn.Module()
        model.register_buffer("grown", torch.zeros(0))
        model.register_buffer("late", None)
        return model, hvd.elastic.TorchState(model)

    model, state = build()
    model.grown = model.late = torch.ones(2)
    trained = model.state_dict()
    state.restore()
    assert model.grown.shape == (0,) and model.late is None
    model, state = build()
    state._load({"model": trained})
    assert model.grown.tolist() == model.late.tolist() == [1, 1]


def test_the_last_finite_checkpoint_outlives_any_number_of_others(tmp_path, monkeypatch, capfd):
    def train(state):
        for _ in range(6):
            state.weight += math.nan if state.weight == 2 else 1
            state.commit()
            state._job_checkpointer.flush()

    monkeypatch.setenv("RONDEL_CHECKPOINT_DIR", str(tmp_path))
    for _ in range(2):
        state = hvd.elastic.TorchState(weight=torch.zeros(()), mask=torch.tensor(-math.inf))
        state._state_number = 1  # as in a new process
        for _epoch in range(2):
            hvd.elastic.run(train)(state)
    finite, *others = sorted(tmp_path.glob("*.ckpt"))
    assert hvd.elastic.load(finite)["weight"] == 2
    assert [path.name for path in others] == [f"commit-0000000{n}.nonfinite.ckpt" for n in (22, 23, 24)]
    said = capfd.readouterr().err
    assert f"state.weight has come to hold NaN or infinity. The last finite checkpoint, {finite}, is" in said
    assert "To go back to the last finite one, remove *.nonfinite.ckpt." in said


def test_a_write_goes_on_during_a_commit_and_the_next_is_of_that_commit(tmp_path, monkeypatch):
    """So the newest file is never older than two writes, however much of the time goes to commits."""

    class Slow(hvd.elastic.TorchState):
        def save(self):
            if self.step == 3:
                go.set()
                self._job_checkpointer.flush()
                assert [entry.commit for entry in reading.entries(tmp_path)] == [1]
            super().save()

    def train(state):
        for state.step in 1, 2, 3:
            state.commit()
            assert writing.wait(60)
        while len(reading.entries(tmp_path)) < 2:
            time.sleep(0.01)

    writing, go, write = threading.Event(), threading.Event(), checkpoint.write
    monkeypatch.setattr(checkpoint, "write", lambda *args: (writing.set(), go.wait(60), write(*args)))
    monkeypatch.setenv("RONDEL_CHECKPOINT_DIR", tmp_path.as_uri())
    state = Slow(step=0)
    state._state_number = 1
    hvd.elastic.run(train)(state)
    assert hvd.elastic.load(tmp_path) == {"model": None, "optimizer": None, "step": 3}


def test_training_with_a_directory_and_no_commit_gives_a_warning(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("RONDEL_CHECKPOINT_DIR", str(tmp_path))
    for train in print, State.commit:
        hvd.elastic.run(train)(hvd.elastic.TorchState())
        assert ("never called state.commit()" in capfd.readouterr().err) == (train is print)


def test_the_sampler_deals_out_what_is_left_at_any_size(monkeypatch):
    dice = random.Random(0)
    for _ in range(200):
        length, size, done, epoch = (
            dice.randrange(20),
            dice.randint(1, 6),
            dice.randrange(22),
            dice.randrange(3),
        )
        order, shares = list(range(length)), []
        random.Random(5 + epoch).shuffle(order)
        for rank in range(size):
            monkeypatch.setattr(world, "rank", lambda rank=rank: rank)
            monkeypatch.setattr(world, "size", lambda size=size: size)
            sampler = ElasticSampler(range(length), seed=5)
            sampler.load_state_dict({"epoch": epoch, "processed_num": done})
            shares.append(list(sampler))
            assert len(shares[-1]) == len(sampler)
        dealt, left = [index for step in zip(*shares, strict=True) for index in step], order[done:]
        assert len(left) <= len(dealt) < len(left) + size
        assert dealt == (left * size)[: len(dealt)]
