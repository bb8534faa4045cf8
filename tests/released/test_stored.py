"""What a release has stored still opens whole. `store.py` has written the files, with that release."""

import os
import pickle
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import horovod.torch as hvd
import rondel
from horovod.common.exceptions import HostsUpdatedInterrupt
from rondel import data


@pytest.fixture(
    params=[path.parent for path in Path(__file__).parent.glob("*/surface.json")], ids=lambda path: path.name
)
def release(request):
    return request.param


def load(path):
    if path.suffix == ".pt":
        return torch.load(path, weights_only=False)
    return pickle.loads(path.read_bytes())


def test_a_tuned_model_stays_tuned_and_trains_as_a_plain_one(release):
    stored = load(release / "tuned_model.pt")
    model, optimizer, inputs = stored["model"], stored["optimizer"], stored["inputs"]
    assert rondel.cpu.chosen(model) == ("onednn_linear", "vector_pooling", "channels_last", "fused_optimizer")
    torch.testing.assert_close(model(inputs), stored["outputs"])
    plain = nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2, 2))
    plain.load_state_dict(model.state_dict())
    plain_optimizer = torch.optim.Adam(plain.parameters())
    plain_optimizer.load_state_dict(load(release / "tuned_model.pt")["optimizer"].state_dict())
    for each, its_optimizer in ((model, optimizer), (plain, plain_optimizer)):
        each(inputs).square().sum().backward()
        its_optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    rondel.cpu.optimize(model, optimizer, choice=[])
    assert "forward" not in vars(model)


def test_process_sets_are_the_registered_ones(ranks, release):
    def work(path):
        assert load(path)[1].ranks == [1] and load(path)[1].process_set_id is None
        second = hvd.add_process_set([1])
        assert load(path) == [hvd.global_process_set, second]
        hvd.remove_process_set(second)

    ranks(2).run(work, release / "process_sets.pt")


def test_a_sync_batch_norm_keeps_its_statistics_and_goes_on(ranks, release):
    def work(path):
        model = load(path)
        return model(torch.tensor([[1.0], [5.0]]) * (hvd.rank() + 1)).detach(), model.state_dict()

    plain = nn.Sequential(nn.BatchNorm1d(1))
    plain(torch.tensor([[0.0], [2.0], [4.0], [6.0]]))
    want = plain(torch.tensor([[1.0], [5.0], [2.0], [10.0]])).chunk(2)
    for rank, got in enumerate(ranks(2).run(work, release / "sync_batch_norm.pt")):
        torch.testing.assert_close(got, (want[rank], plain.state_dict()))


def test_an_optimizer_and_its_state_dict_keep_their_momentum(ranks, release):
    def work(path, whole):
        stored = load(path)
        model = stored["model"]
        plain = stored["optimizer"] if whole else torch.optim.SGD(model.parameters(), lr=9)
        optimizer = hvd.DistributedOptimizer(plain)
        if not whole:
            optimizer.load_state_dict(stored["state_dict"])
        (model.weight * 2 * hvd.rank()).sum().backward()
        optimizer.step()
        return model.weight.item()

    for whole in (
        True,
        False,
    ):  # from 0.5, by 0.25 times (0.5 times the momentum of 2, plus the gradient of 1)
        assert ranks(2).run(work, release / "optimizer.pt", whole) == [0, 0]


def test_a_sampler_goes_on_where_it_was(ranks, release):
    def work(path):
        stored, fresh = load(path), hvd.elastic.ElasticSampler(range(10), seed=3)
        fresh.load_state_dict(stored["state_dict"])
        assert list(stored["sampler"]) == stored["left"]
        stored["sampler"].reset()
        assert list(stored["sampler"]) == list(fresh)
        return list(fresh)

    assert ranks(2).run(work, release / "sampler.pt")[0] == load(release / "sampler.pt")["left"]


def test_a_torch_state_rolls_back_and_commits(ranks, release):
    def work(path):
        state = load(path)
        nn.init.zeros_(state.model.weight)
        state.sampler.set_epoch(9)
        state.restore()
        state.sync()
        state.commit()
        return state.model.weight.item(), state.sampler.epoch

    assert ranks(2).run(work, release / "torch_state.pt") == [(0.5, 2)] * 2


def test_a_job_resumes_from_its_checkpoint_to_the_same_weights(ranks, release, tmp_path):
    def work(directory):
        model = nn.Sequential(nn.Linear(1, 4), nn.Dropout(), nn.Linear(4, 1))
        optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()))
        loader = data.Loader(torch.arange(12.0)[:, None], batch_size=2)

        @hvd.elastic.run
        def train(state):
            (batch,) = [*loader]
            model(batch).square().sum().backward()
            optimizer.step()

        state = hvd.elastic.TorchState(model, optimizer, loader=loader, step=0)
        state._state_number = 1  # as in a new process
        with mock.patch.dict(os.environ, RONDEL_CHECKPOINT_DIR=str(directory)):
            train(state)
        return model.state_dict()

    assert rondel.elastic.load(release / "checkpoints")["step"] == 2
    for got in ranks(2).run(work, shutil.copytree(release / "checkpoints", tmp_path / "saved")):
        torch.testing.assert_close(got, load(release / "checkpoint_weights.pt"))


def test_options_and_errors_are_todays_classes(release):
    compressions = [hvd.Compression.none, hvd.Compression.fp16, hvd.Compression.bf16]
    assert load(release / "options.pt") == [*compressions, hvd.Sum, hvd.Adasum]
    *errors, interrupt = load(release / "errors.pt")
    kinds = rondel.HorovodInternalError, rondel.MismatchError, rondel.DeadlockError, rondel.PeerError
    kinds += hvd.elastic.CheckpointError, data.DataError
    assert [(type(error), str(error)) for error in errors] == [(kind, "why") for kind in kinds]
    assert type(interrupt) is HostsUpdatedInterrupt and interrupt.skip_sync


def test_an_index_finds_every_record(release):
    records = data.TFRecordDataset(release / "shard.tfrecord", index=release / "shard.tfrecord.idx")
    assert [record["numbers"].tolist() for record in records] == [[0], [0, 1], [0, 1, 2]]


def test_a_loader_a_split_and_a_record_give_the_same_samples(release):
    stored, fresh = load(release / "loader.pickle"), data.Loader(list(range(10)), batch_size=2, seed=1)
    assert [batch.tolist() for batch in fresh] == stored["first_epoch"]
    assert [batch.tolist() for batch in stored["loader"]] == [batch.tolist() for batch in fresh]
    stored = load(release / "split.pickle")
    assert [list(part) for part in stored["parts"]] == stored["items"]
    assert load(release / "record.pickle")["numbers"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("name", "values", "want"),
    [
        ("npy", lambda row: row, [[0, 1], [2, 3], [4, 5]]),
        ("tfrecord", lambda record: record["numbers"], [[0], [0, 1], [0, 1, 2]]),
        ("frame", lambda item: item[0], [[1, 2, 3]]),
    ],
)
def test_a_dataset_reads_its_files_again(release, monkeypatch, name, values, want):
    monkeypatch.chdir(release)
    dataset = load(release / f"{name}_dataset.pickle")
    assert [values(dataset[index]).flatten().tolist() for index in range(len(dataset))] == want
    assert [values(batch).flatten().tolist() for batch in data.Loader(dataset, shuffle=False)] == want
