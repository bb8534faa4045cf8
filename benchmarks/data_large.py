"""rondel.data on files that must come from the disk, and what shuffle="blocks" does to accuracy.

    python benchmarks/data_large.py [cold] [accuracy]

"cold" writes a 4 GB file under TMPDIR, and evicts it from the page cache before each timing. To run it under
a real memory cap, start it with `systemd-run --scope -p MemoryMax=1G`, or as a Slurm job with `--mem=1G`.
"accuracy" needs Fashion-MNIST, from Debian's dataset-fashion-mnist.
"""

import argparse
import ctypes
import gzip
import mmap
import os
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch
from torch import nn

from data import row, table
from rondel.data import Loader, NpyDataset, read_ahead

ROW, BATCH = 3072, 256
FASHION = Path("/usr/share/datasets/fashion-mnist")
MADV_PAGEOUT = 21


def write_rows(path, count):
    piece = np.random.default_rng(0).integers(0, 256, (8192, ROW), np.uint8)
    with open(path, "wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (count, ROW)}
        np.lib.format.write_array_header_1_0(file, header)
        for at in range(0, count, len(piece)):
            file.write(piece[: count - at])
        file.flush()
        os.fsync(file.fileno())


def from_disk(path, read):
    """Megabytes a second of `read()`, which returns its bytes, and the bytes fetched for each of those."""
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before, began = psutil.Process().io_counters().read_bytes, time.perf_counter()
    size = read(path)
    return size / (time.perf_counter() - began) / 1e6, (
        psutil.Process().io_counters().read_bytes - before
    ) / size


def in_order(path):
    buffer = bytearray(1 << 20)
    with open(path, "rb", buffering=0) as file:
        return sum(iter(lambda: file.readinto(buffer), 0))


def blocks(path, **options):
    return sum(batch.nbytes for batch in Loader(NpyDataset(path), BATCH, "blocks", **options))


def shuffled(path):
    """Only the first twentieth: later on, most rows would be in pages that earlier ones have brought."""
    loader = Loader(NpyDataset(path), BATCH)
    return sum(batch.nbytes for _, batch in zip(range(len(loader) // 20), loader, strict=False))


def forgetful(path, peaks):
    """Blocks, with each run evicted as soon as the loader lets go of it, as a full memory would do."""

    def watch():
        with open(path, "rb") as file:
            pages = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
        cached = np.zeros(-(-len(pages) // mmap.PAGESIZE), np.uint8)
        while not done.wait(0.5):
            ctypes.CDLL(None).mincore(pages.ctypes, ctypes.c_size_t(len(pages)), cached.ctypes)
            peaks.append(np.count_nonzero(cached) * mmap.PAGESIZE)

    done = threading.Event()
    (watcher := threading.Thread(target=watch)).start()
    try:
        with mock.patch.object(read_ahead, "_DONE", MADV_PAGEOUT):
            return blocks(path)
    finally:
        done.set(), watcher.join()


def cold(args):
    with tempfile.TemporaryDirectory() as folder:
        path, peaks = args.file or f"{folder}/rows.npy", []
        if not os.path.exists(path):
            write_rows(path, 4 * 10**9 // ROW)
        ways = {
            "In order, 1 MiB a read": in_order,
            'shuffle="blocks"': blocks,
            "The same, each run evicted after its use": lambda path: forgetful(path, peaks),
            "The same, rank 1 of 4": lambda path: blocks(path, rank=1, world_size=4),
            "shuffle=True": shuffled,
        }
        rounds = [{name: from_disk(path, read) for name, read in ways.items()} for _ in range(args.rounds)]
    table(
        "3 KB rows of a 4 GB file, from the disk; the best round",
        "Read",
        "MB/s",
        "Of in order",
        "Bytes read",
        "All rounds",
    )
    fastest = {name: max(each[name] for each in rounds) for name in ways}
    for name, (speed, fetched) in fastest.items():
        ratio, speeds = speed / next(iter(fastest.values()))[0], (f"{each[name][0]:.0f}" for each in rounds)
        row(name, f"{speed:,.0f}", f"{ratio:.0%}", f"{fetched:.2f}x", " ".join(speeds))
    print(f"\nWith runs evicted, at most {max(peaks) / 1e6:.0f} MB of the file were in memory.")


def fashion(prefix):
    def read(name, header):
        return np.frombuffer(
            gzip.decompress((FASHION / f"{prefix}-{name}-ubyte.gz").read_bytes())[header:], np.uint8
        )

    return read("images-idx3", 16).reshape(-1, 784), read("labels-idx1", 8).astype(np.int64)


def train(loader, test, seed, epochs=2):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * len(loader))
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["x"] / 255), batch["y"]).backward()
            optimizer.step(), schedule.step()
    return (model(torch.tensor(test[0]) / 255).argmax(1).numpy() == test[1]).mean() * 100


def accuracy(args):
    (images, labels), test = fashion("train"), fashion("t10k")
    table("Fashion-MNIST sorted by class, an MLP, 2 epochs", "Order", "Accuracy", "Standard error")
    with tempfile.TemporaryDirectory() as folder:
        for name, values in ("x", images), ("y", labels):
            np.save(f"{folder}/{name}.npy", values[labels.argsort(kind="stable")])
        dataset = NpyDataset({name: f"{folder}/{name}.npy" for name in "xy"})
        orders = {"shuffle=True": {}}
        for size, window in (16, 64), (16, 16), (256, 64), (256, 16), (256, 4):
            orders[f"{window} runs of {size}"] = {"shuffle": "blocks", "block_size": size, "window": window}
        for name, options in orders.items():
            scores = [train(Loader(dataset, BATCH, seed=n, **options), test, n) for n in range(args.rounds)]
            row(name, f"{np.mean(scores):.2f}", f"{np.std(scores, ddof=1) / len(scores) ** 0.5:.2f}")


if __name__ == "__main__":
    parts = {"cold": cold, "accuracy": accuracy}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="both by default")
    parser.add_argument("--rounds", type=int, default=5, help="timings, or seeds, of each kind")
    parser.add_argument("--file", help="keep the 4 GB file here, for the next run")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no part is called {min(unknown)}; choose from {', '.join(parts)}")
    torch.set_num_threads(1)
    for name in args.parts or parts:
        parts[name](args)
