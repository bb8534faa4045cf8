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
    "array": lambda: (np.sum, np.zeros(4, int), put(1)),
    "shared value": lambda: (
        lambda held: held.value,
        multiprocessing.Value("i"),
        lambda dataset: setattr(dataset.held, "value", 1),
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
    rows.transform = lambda row: row + 5
    assert epoch(loader) == [5, 5]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("options", [{"shuffle": False}, {"shuffle": "blocks"}, {"sampler": range(3)}])
def test_a_subsets_new_indices_are_used(write, workers, options):
    subset = Subset(NpyDataset(write.npy("a.npy", np.arange(10))), range(3))
    loader = Loader(subset, 2, num_workers=workers, **options)
    assert sorted(epoch(loader)) == [0, 1, 2]
    subset.indices = [3, 4, 5]
    assert sorted(epoch(loader)) == [3, 4, 5]
    subset.indices[0] = 9
    assert sorted(epoch(loader)) == [4, 5, 9]
    subset.indices = range(3)
    assert sorted(epoch(loader)) == [0, 1, 2]
    subset.dataset = NpyDataset(write.npy("b.npy", -np.arange(10)))
    assert sorted(epoch(loader)) == [-2, -1, 0]


def test_workers_outlive_a_loop_only_with_no_code_of_the_users_or_if_asked(write):
    class Derived(NpyDataset):
        pass

    def kept(dataset, **options):
        before = set(multiprocessing.active_children())
        loader = Loader(dataset, 2, num_workers=1, **options)
        first, second = [list(loader) and set(multiprocessing.active_children()) - before for _ in range(2)]
        assert first == second
        loader.close()
        return bool(first)

    rows = NpyDataset(path := write.npy("a.npy", np.arange(4)))
    assert kept(rows) and kept(split(rows)[0]) and kept(range(4), persistent_workers=True)
    assert not any(map(kept, [range(4), Derived(path), NpyDataset(path, abs), Subset(rows, [0])]))
    for options in {"collate_fn": len}, {"worker_init_fn": abs}, {"persistent_workers": False}:
        assert not kept(rows, **options)


def test_persistent_workers_keep_their_copy_until_it_is_closed_or_has_another_length():
    loader = Loader(data := [0, 1], 4, shuffle=False, num_workers=1, persistent_workers=True)
    assert epoch(loader) == [0, 1]
    data[0] = 5
    assert epoch(loader) == [0, 1]
    loader.close()
    assert epoch(loader) == [5, 1]
    data.append(2)
    assert epoch(loader) == [5, 1, 2]
