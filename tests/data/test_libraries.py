"""Other libraries' datasets under the loader.

Each test runs in a forked process, which keeps the libraries and their threads out of the other tests.
"""

import multiprocessing
import os
import traceback
from datetime import timedelta
from functools import wraps
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed as dist

from rondel.data import Loader, TarDataset


def in_forks(function, count):
    """The results of `function(number)`."""

    def run(number, pipe):
        torch.set_num_threads(1)
        try:
            pipe.send((None, function(number)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))

    processes, pipes = [], []
    try:
        for number in range(count):
            ours, theirs = multiprocessing.Pipe()
            processes.append(multiprocessing.get_context("fork").Process(target=run, args=(number, theirs)))
            processes[-1].start(), theirs.close(), pipes.append(ours)
        errors, results = zip(*(pipe.recv() for pipe in pipes), strict=True)
    finally:
        for process in processes:
            process.kill(), process.join()
    assert not any(errors), "\n".join(filter(None, errors))
    return results


def isolated(test):
    @wraps(test)
    def run(**fixtures):
        in_forks(lambda _: test(**fixtures), 1)

    return run


def on_two_ranks(function, folder):
    """On plain torch.distributed. `function` gives epochs of batches; this gives each epoch's samples."""

    def rank(number):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=200), 2, number)
        epochs = function(number)
        dist.barrier()
        return epochs

    for first, second in zip(*in_forks(rank, 2), strict=True):
        assert len(first) == len(second)
        yield sorted(sample for batch in first + second for sample in batch)


def resumed(make, steps=3):
    """An epoch's batches, of which all but the first few come from a new loader with rank 0's state."""
    before, after = make(), make()
    done = list(islice(before, steps))
    dist.broadcast_object_list(state := [before.state_dict()])
    after.load_state_dict(state[0])
    return done + list(after)


@isolated
def test_webdataset(write, tmp_path):
    import webdataset as wds

    bounds = 0, 20, 27, 50, 53, 70
    urls = [
        str(
            write.tar(
                f"{a}.tar", [(f"x.y/{n}.{kind}", b"%d" % n) for n in range(a, b) for kind in ("CLS", "a.b")]
            )
        )
        for a, b in zip(bounds, bounds[1:], strict=False)  # noqa: RUF007
    ]
    theirs = [
        {key: value for key, value in sample.items() if key == "__key__" or not key.startswith("__")}
        for sample in wds.WebDataset(urls, shardshuffle=False)
    ]
    assert list(TarDataset(urls)) == theirs

    def loader(splitter, workers=0, buffer=1, shardshuffle=False):
        stream = wds.WebDataset(urls, nodesplitter=splitter, shardshuffle=shardshuffle)
        stream = stream.shuffle(buffer) if buffer > 1 else stream
        return Loader(stream.map(lambda sample: int(sample["cls"])), 4, num_workers=workers, collate_fn=list)

    def rank(_):
        with pytest.raises(ValueError, match="unseeded shuffle"):
            list(loader(None, buffer=10))
        shuffled = list(loader(wds.split_by_node, 2, buffer=10, shardshuffle=5))
        return shuffled, resumed(lambda: loader(wds.split_by_node)), resumed(lambda: loader(None, 2))

    assert list(on_two_ranks(rank, tmp_path)) == [list(range(70))] * 3


class RowGroups:
    """As docs/data-formats.md has it."""

    def __init__(self, file):
        self.file = file

    def __len__(self):
        return self.file.num_row_groups

    def __getitem__(self, index):
        return self.file.read_row_group(index)["n"].to_pylist()


@isolated
def test_hugging_face_and_parquet(tmp_path):
    os.environ.update(
        HF_HUB_OFFLINE="1",
        HF_DATASETS_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HOME=str(tmp_path / "home"),
    )
    import datasets
    import pyarrow as pa
    import pyarrow.parquet as pq
    from datasets.distributed import split_dataset_by_node

    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # 5 s at the end of each shuffled Parquet stream
    files = [str(tmp_path / f"{number}.parquet") for number in range(4)]
    for file, numbers in zip(files, np.split(np.arange(70), [30, 35, 62]), strict=True):
        pq.write_table(pa.table({"n": numbers}), file, row_group_size=6)
    groups = Loader(RowGroups(pq.ParquetFile(files[0])), None, num_workers=2)
    assert sorted(n for group in groups for n in group) == list(range(30))
    table = datasets.Dataset.from_parquet(files).with_format("torch")
    batches = Loader(table, 8, "blocks", block_size=4, num_workers=1)
    assert torch.cat([batch["n"] for batch in batches]).sort().values.tolist() == list(range(70))

    def loader(stream, workers=0):
        return Loader(stream, 4, num_workers=workers, collate_fn=lambda rows: [row["n"] for row in rows])

    def stream():
        return datasets.IterableDataset.from_parquet(files)

    def rank(number):
        with pytest.raises(ValueError, match="unseeded shuffle"):
            list(loader(stream().shuffle(seed=number, buffer_size=10)))
        shuffled = loader(split_dataset_by_node(stream().shuffle(seed=1, buffer_size=10), number, 2))
        first = list(shuffled)
        next(iter(shuffled))
        second = list(shuffled)
        assert first != second
        whole = resumed(lambda: loader(stream()))
        return first, second, whole, resumed(lambda: loader(split_dataset_by_node(stream(), number, 2), 2))

    assert list(on_two_ranks(rank, tmp_path)) == [list(range(70))] * 4


@isolated
def test_hdf5(tmp_path):
    import h5py

    rows = np.arange(6000).reshape(600, 10)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=rows, chunks=(20, 10), compression="gzip")
    with h5py.File(tmp_path / "a.h5") as file:
        for workers in 0, 2:
            got = torch.cat(
                list(Loader(file["x"], 32, "blocks", block_size=20, window=4, num_workers=workers))
            )
            assert np.array_equal(got[got[:, 0].argsort()], rows)
