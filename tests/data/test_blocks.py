import ctypes
import json
import mmap
import os
import random
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import ConcatDataset

from rondel.data import (
    FrameDataset,
    ImageDataset,
    Loader,
    NpyDataset,
    TarDataset,
    TFRecordDataset,
    TokenDataset,
    disk_waits,
    read_ahead,
    split,
)
from rondel.data.dataset import FileDataset
from rondel.data.order import Blocks, EpochPlan
from rondel.text.messages import say_once


def steps_of(length, total, size, blocks, position=0, epoch=0):
    """For each step, each rank's samples."""
    plans = [EpochPlan(length, total // size, True, 5, False, rank, size, blocks) for rank in range(size)]
    return list(zip(*(plan.batches(epoch, plan.steps(position)) for plan in plans), strict=True))


def test_each_sample_comes_once_and_a_step_holds_the_same_at_any_world_size():
    draw = random.Random(0)
    for _ in range(200):
        length = draw.choice([draw.randint(1, 40), draw.randint(1, 3000)])
        blocks = Blocks(draw.choice([1, 2, 7, 64, 1500]), draw.choice([1, 3, 16, 256, 32768]))
        total, size = 12 * draw.randint(1, 4), draw.choice([2, 3, 4, 6, 12])
        whole = np.concatenate([batch for (batch,) in steps_of(length, total, 1, blocks)])
        assert sorted(whole) == list(range(length))
        position = draw.choice([0, draw.randrange(length)])
        for at, step in zip(
            range(position, length, total), steps_of(length, total, size, blocks, position), strict=True
        ):
            want, got = whole[at : at + total], np.concatenate(step)
            assert set(got) == set(want) and len(got) == max(len(want), size)


@pytest.mark.parametrize(("total", "size", "hosts"), [(512, 8, 4), (96, 6, 3), (32, 4, 2), (2048, 64, 16)])
def test_each_host_reads_about_its_share_of_the_runs(total, size, hosts):
    ranks = list(zip(*steps_of(100_000, total, size, Blocks(25, 256)), strict=True))
    for host in np.split(np.arange(size), hosts):
        samples = np.unique(np.concatenate([batch for rank in host for batch in ranks[rank]]))
        gaps = np.diff(samples)
        covered = gaps[gaps <= 25].sum()  # as if every run that the host touches were read whole
        assert covered < 1.25 * 100_000 / hosts


def test_a_batch_mixes_a_file_that_is_sorted_by_class_and_each_epoch_is_new():
    first, second = (np.array(steps_of(102_400, 256, 1, Blocks(50, 256), epoch=n))[:, 0] for n in range(2))
    counts = np.array([np.bincount(batch // 10_240, minlength=10) for batch in first])
    assert np.abs(counts - 25.6).max() < 2  # in a full shuffle, a count has a standard deviation of 4.8
    assert len(set(first[0]) & set(second[0])) < 10
    assert np.mean(np.abs(np.diff(first, axis=0)) == 1) < 0.1  # runs are not read in order


def test_a_trillion_samples_need_no_table():
    loader = Loader(range(10**12), 1000, "blocks", rank=1, world_size=2)
    loader.load_state_dict(loader.state_dict() | {"position": 10**12 - 2000})
    (batch,) = loader
    assert len(batch.unique()) == 1000 and 0 <= batch.min() < 10**11 < batch.max() < 10**12


def test_the_largest_window_gives_each_sample_once():
    loader = Loader(range(70_000), 10_000, "blocks", block_size=2, window=32768)
    assert torch.cat(list(loader)).sort().values.equal(torch.arange(70_000))


def test_reading_ahead_changes_no_batch_at_any_size():
    draw = random.Random(0)
    for _ in range(60):
        length, total, blocks = (
            draw.randint(1, 400),
            2 * draw.randint(3, 30),
            Blocks(draw.randint(1, 40), draw.randint(1, 9)),
        )
        options = {"block_size": blocks.size, "window": blocks.window, "seed": 5, "rank": 1, "world_size": 2}
        got = Loader(range(length), total // 2, "blocks", **options)
        assert [batch.tolist() for batch in got] == [
            step[1].tolist() for step in steps_of(length, total, 2, blocks)
        ]


def kinds(write):
    """Datasets of 24 samples, each with the function that gives a batch's numbers."""
    numbers = np.arange(24)
    write.npy("rows/0.npy", numbers[:5]), write.npy("rows/1.npy", numbers[5:])
    (
        write.file("records/t-0", write.numbered(range(9))),
        write.file("records/t-1", write.numbered(range(9, 24))),
    )
    for shard in range(2):
        write.tar(f"tar/{shard}.tar", [(f"{n}.id", bytes([n])) for n in range(12 * shard, 12 * shard + 12)])
    write.video("frames/class/video", range(24))
    rows = NpyDataset(write.folder / "rows")
    return [
        (rows, torch.Tensor.tolist),
        (TokenDataset(write.folder / "rows", 1), lambda batch: batch[:, 0].tolist()),
        (TFRecordDataset(write.folder / "records"), lambda batch: batch["id"][:, 0].tolist()),
        (TarDataset(write.folder / "tar"), lambda batch: [each[0] for each in batch["id"]]),
        (FrameDataset(write.folder / "frames", 1), lambda batch: batch[0][:, 0, 0, 0, 0].tolist()),
        (ImageDataset(write.folder / "frames"), lambda batch: batch[0][:, 0, 0, 0].tolist()),
        (ConcatDataset([NpyDataset(write.folder / f"rows/{n}.npy") for n in range(2)]), torch.Tensor.tolist),
    ]


def test_every_dataset_is_served_and_takes_advice(write):
    for dataset, numbers in kinds(write):
        for options in {}, {"block_size": 5, "window": 2, "num_workers": 1}:
            loader = Loader(dataset, 5, "blocks", **options)
            assert sorted(number for batch in loader for number in numbers(batch)) == list(range(24))
        if isinstance(dataset, FileDataset):  # the threads keep their errors to themselves
            dataset._advise(3, 24, mmap.MADV_WILLNEED)


def test_folders_of_many_classes_get_more_runs_than_classes(write):
    for name in range(100):
        write.video(f"{name}/video", [0])
    next(iter(loader := Loader(ImageDataset(write.folder), 2, "blocks")))
    assert loader.state_dict()["marks"]["window"] == 400


def test_runs_of_a_split_are_neighbours_in_the_file():
    train = split(range(10_000), 0.2)[0]
    order = torch.cat(list(Loader(train, 100, "blocks", block_size=100, window=1)))
    assert sorted(order.tolist()) == sorted(train) and order.view(80, 100).float().std(1).median() < 50


def test_every_run_is_fetched_before_its_use_and_two_windows_are_held_at_most(write, monkeypatch):
    held, fetched, most = np.zeros(40_000, int), [], []

    def advise(_, start, stop, advice):
        held[start:stop] += {mmap.MADV_WILLNEED: 1, mmap.MADV_DONTNEED: -1}.get(advice, 0)
        fetched.append((stop - start) * (advice == mmap.MADV_WILLNEED))

    monkeypatch.setattr(NpyDataset, "_advise", advise)
    monkeypatch.setattr(read_ahead, "_THREADS", 1)
    rows = NpyDataset(write.npy("a.npy", np.arange(40_000)))
    for batch in Loader(rows, 32, "blocks", block_size=50, window=16, rank=1, world_size=2):
        assert held[batch].all()
        most.append(np.count_nonzero(held))
    assert max(most) <= 2 * 50 * 16 / 2 * 1.5 and sum(fetched) < 1.1 * 40_000 / 2


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def on_disk(write):
    evict(path := write.npy("a.npy", np.zeros((4000, 4096), np.uint8)))
    before = psutil.Process().io_counters().read_bytes
    path.read_bytes()
    if psutil.Process().io_counters().read_bytes - before < 16e6:
        pytest.skip("the temporary folder is not on a disk whose reads are counted")
    evict(path)
    return path


def test_a_rank_reads_about_its_share_from_the_disk(on_disk):
    loader = Loader(NpyDataset(on_disk), 8, "blocks", block_size=25, window=8, rank=1, world_size=4)
    assert sum(map(len, loader)) == 1000
    with open(on_disk, "rb") as file:
        pages = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    cached = np.zeros(-(-len(pages) // mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mincore(pages.ctypes, ctypes.c_size_t(len(pages)), cached.ctypes)
    assert (cached & 1).mean() < 0.4


def test_a_full_shuffle_says_once_that_blocks_would_help_if_it_reads_the_disk(on_disk, monkeypatch, capsys):
    monkeypatch.setattr(disk_waits, "_SECONDS", 0)
    monkeypatch.setattr(disk_waits, "_LEAST_SHARE", 0)
    loader = Loader(NpyDataset(on_disk), 100)
    for said in 1, 0:  # the second epoch comes from the page cache
        say_once.cache_clear()
        list(loader)
        assert capsys.readouterr().err.count('shuffle="blocks"') == said


STATES = json.loads(Path(__file__).with_name("loader_state_v2.json").read_text())


@pytest.mark.parametrize("case", STATES["blocks"])
def test_a_version_2_state_means_what_it_always_did_whatever_the_loaders_own_blocks(case):
    loader = Loader(range(case["state"]["length"]), 6, "blocks", block_size=3)
    loader.load_state_dict(case["state"])
    assert loader.state_dict() == case["state"]
    assert [batch.tolist() for batch in islice(loader, 2)] == case["next"]
    with pytest.raises(ValueError, match="order='blocks'"):
        Loader(loader.dataset).load_state_dict(case["state"])
