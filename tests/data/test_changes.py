"""A dataset that has changed between epochs gives its new samples from the first batch on."""

import multiprocessing
import os
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from rondel.data import Loader, NpyDataset, split

STAGE = 0


class Reading:
    def __init__(self, read, held=None):
        self.read, self.held = read, held

    def __len__(self):
        return 6

    def __getitem__(self, _):
        return self.read(self.held)


def epoch(loader):
    return torch.cat(list(loader)).tolist()


def put(key):
    return lambda dataset: dataset.held.__setitem__(key, 1)


CHANGES = {
    "attribute": lambda: (int, 0, lambda dataset: setattr(dataset, "held", 1)),
    "list": lambda: (sum, [0, 0], put(1)),
    "key": lambda: (min, {0: None}, lambda dataset: dataset.held.update({1: dataset.held.pop(0)})),
    "set": lambda: (len, set(), lambda dataset: dataset.held.add(5)),
    "array": lambda: (np.sum, np.zeros(4, int)[::2], put(1)),
    "bytearray": lambda: (sum, bytearray(2), put(1)),
    "tensor": lambda: (torch.sum, torch.zeros(3).bfloat16(), lambda dataset: dataset.held.data[1:2].fill_(1)),
    "long list": lambda: (lambda held: held[-1], [0] * 200_000, put(-1)),
    "large array": lambda: (lambda held: held[-1], np.zeros(65 << 20, np.uint8), put(-1)),
    "shared value": lambda: (
        lambda held: held.value,
        multiprocessing.Value("i"),
        lambda dataset: setattr(dataset.held, "value", 1),
    ),
    "extension type": lambda: (
        lambda held: int(held.state["state"]["state"] != np.random.PCG64(0).state["state"]["state"]),
        np.random.PCG64(0),
        lambda dataset: dataset.held.advance(1),
    ),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_is_seen(kind):
    read, held, change = CHANGES[kind]()
    loader = Loader(dataset := Reading(read, held), 2, num_workers=1)
    assert epoch(loader) == [0] * 6
    change(dataset)
    assert epoch(loader) == [1] * 6


def test_a_change_outside_the_dataset_is_seen(monkeypatch, write):
    rows = NpyDataset(write.npy("a.npy", [0, 0]), lambda row: row + STAGE + int(os.getenv("STAGE", "0")))
    loader = Loader(rows, num_workers=1)
    assert epoch(loader) == [0, 0]
    monkeypatch.setattr(sys.modules[__name__], "STAGE", 1)
    assert epoch(loader) == [1, 1]
    monkeypatch.setenv("STAGE", "2")
    assert epoch(loader) == [3, 3]
    rows.transform = None
    assert epoch(loader) == [0, 0]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("options", [{"shuffle": False}, {"shuffle": "blocks"}, {"persistent_workers": True}])
def test_a_subsets_new_indices_are_used(workers, options):
    loader = Loader(subset := Subset(range(10), [0, 1, 2]), 2, num_workers=workers, **options)
    assert sorted(epoch(loader)) == [0, 1, 2]
    subset.indices = [3, 4, 5]
    assert sorted(epoch(loader)) == [3, 4, 5]
    subset.indices[0] = 9
    assert sorted(epoch(loader)) == [4, 5, 9]


@pytest.mark.parametrize(
    ("large", "persistent", "kept"),
    [(False, None, True), (False, False, False), (True, None, False), (True, True, True)],
)
def test_workers_are_kept_only_if_nothing_can_have_changed_or_if_asked(write, large, persistent, kept):
    held = [0] * 200_000 if large else [np.load(write.npy("a.npy", [1]), "r"), torch.nn.Linear(2, 2)]
    dataset = Reading(lambda _: os.getpid(), [held, split(NpyDataset(write.npy("b.npy", [1, 2])))])
    loader = Loader(dataset, 6, num_workers=1, persistent_workers=persistent)
    assert (epoch(loader) == epoch(loader)) == kept
