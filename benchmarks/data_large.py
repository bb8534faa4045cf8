"""rondel.data on files that must come from the disk, and what shuffle="blocks" does to accuracy.

    python benchmarks/data_large.py [cold] [accuracy] [classes]

"cold" writes a 4 GB file under TMPDIR, and evicts it from the page cache before each timing. Its memory cap
is simulated. For a real one, start it with `systemd-run --scope -p MemoryMax=1G`, or under `srun --mem=1G`.
"accuracy" and "classes" need Fashion-MNIST, from Debian's dataset-fashion-mnist.
"""

import argparse
import ctypes
import gzip
import mmap
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

from data import row, table
from rondel.data import Loader, NpyDataset

ROW, BATCH = 3072, 256
FASHION = Path("/usr/share/datasets/fashion-mnist")
PROBES = []  # the seconds spent on counting cached pages, which are no part of a timing


def write_rows(path, count):
    piece = np.random.default_rng(0).integers(0, 256, (8192, ROW), np.uint8)
    with open(path, "wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (count, ROW)}
        np.lib.format.write_array_header_1_0(file, header)
        for at in range(0, count, len(piece)):
            file.write(piece[: count - at])
        file.flush()
        os.fsync(file.fileno())


def evict(path):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def in_memory(path):
    began = time.perf_counter()
    with open(path, "rb") as file:
        pages = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    cached = np.zeros(-(-len(pages) // mmap.PAGESIZE), np.uint8)
    ctypes.CDLL(None).mincore(pages.ctypes, ctypes.c_size_t(len(pages)), cached.ctypes)
    size = np.count_nonzero(cached) * mmap.PAGESIZE
    PROBES.append(time.perf_counter() - began)
    return size


def fetched():
    """By this process, and by its workers that have ended."""
    return psutil.Process().io_counters().read_bytes


def from_disk(path, read):
    """Megabytes a second of `read()`, which returns its bytes, and the bytes fetched for each of those."""
    evict(path)
    assert in_memory(path) < 10**7, "the file cannot be evicted; is TMPDIR in memory?"
    PROBES.clear()
    before, began = fetched(), time.perf_counter()
    size = read(path)
    return size / (time.perf_counter() - began - sum(PROBES)) / 1e6, (fetched() - before) / size


def in_order(path):
    buffer = bytearray(1 << 20)
    with open(path, "rb", buffering=0) as file:
        return sum(iter(lambda: file.readinto(buffer), 0))


def direct(path, threads=4, piece=4 << 20):
    """In order, past the page cache, with several reads in flight."""

    def read(first):
        buffer, places = mmap.mmap(-1, piece), range(first * piece, os.path.getsize(path), threads * piece)
        return sum(os.preadv(fd, [buffer], at) for at in places)

    fd = os.open(path, os.O_RDONLY | os.O_DIRECT)
    try:
        with ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(read, range(threads)))
    finally:
        os.close(fd)


def blocks(path, **options):
    return sum(batch.nbytes for batch in Loader(NpyDataset(path), BATCH, "blocks", **options))


def shuffled(path):
    """Only the first twentieth: later on, most rows would be in pages that earlier ones have brought."""
    loader = Loader(NpyDataset(path), BATCH)
    return sum(batch.nbytes for _, batch in zip(range(len(loader) // 20), loader, strict=False))


def capped(path, peaks):
    """Blocks, with the whole file evicted, but for its mapped pages, whenever a quarter may be in memory."""
    room = os.path.getsize(path) // 4 - 150 * 10**6  # a window is fetched at once
    size, limit = 0, fetched() + room
    for step, batch in enumerate(Loader(NpyDataset(path), BATCH, "blocks")):
        size += batch.nbytes
        if step % 16 == 0 and (now := fetched()) > limit:
            peaks.append(in_memory(path))
            evict(path)
            limit = now + room - in_memory(path)
    return size


def cold(args):
    with tempfile.TemporaryDirectory() as folder:
        path, peaks = args.file or f"{folder}/rows.npy", []
        if not os.path.exists(path):
            write_rows(path, 4 * 10**9 // ROW)
        ways = {
            "In order, O_DIRECT, 4 reads of 4 MiB in flight": direct,
            "In order, plain reads of 1 MiB": in_order,
            'shuffle="blocks"': blocks,
            "The same, a quarter in memory": lambda path: capped(path, peaks),
            "The same, 2 workers": lambda path: blocks(path, num_workers=2, persistent_workers=False),
            "The same, rank 1 of 4": lambda path: blocks(path, rank=1, world_size=4),
            "shuffle=True": shuffled,
        }
        rounds = [{name: from_disk(path, read) for name, read in ways.items()} for _ in range(args.rounds)]
    columns = "Read", "MB/s", "Of the first", "Bytes read", "All rounds"
    table("3 KB rows of a 4 GB file, from the disk; medians", *columns)
    medians = {name: np.median([each[name] for each in rounds], axis=0) for name in ways}
    for name, (speed, read) in medians.items():
        ratio, speeds = speed / next(iter(medians.values()))[0], (f"{each[name][0]:.0f}" for each in rounds)
        row(name, f"{speed:,.0f}", f"{ratio:.0%}", f"{read:.2f}x", " ".join(speeds))
    print(f"\nUnder the cap, at most {max(peaks) / 1e6:.0f} MB of the file were in memory.")


def fashion(prefix):
    def read(name, header):
        return np.frombuffer(
            gzip.decompress((FASHION / f"{prefix}-{name}-ubyte.gz").read_bytes())[header:], np.uint8
        )

    return read("images-idx3", 16).reshape(-1, 784), read("labels-idx1", 8).astype(np.int64)


def pairs(images, labels):
    """100 classes: the even pixels of one picture, and the odd ones of the next."""
    return np.hstack([images[:, ::2], np.roll(images, 1, 0)[:, 1::2]]), labels * 10 + np.roll(labels, 1)


def train(loader, test, seed, epochs=2):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, test[1].max() + 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * len(loader))
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["x"] / 255), batch["y"]).backward()
            optimizer.step(), schedule.step()
    return (model(torch.tensor(test[0]) / 255).argmax(1).numpy() == test[1]).mean() * 100


def compare(images, labels, test, shapes, rounds):
    title = f"Fashion-MNIST sorted into {labels.max() + 1} classes, an MLP, 2 epochs"
    table(title, "Order", "Accuracy", "Standard error")
    with tempfile.TemporaryDirectory() as folder:
        for name, values in ("x", images), ("y", labels):
            np.save(f"{folder}/{name}.npy", values[labels.argsort(kind="stable")])
        dataset = NpyDataset({name: f"{folder}/{name}.npy" for name in "xy"})
        orders = {"shuffle=True": {}}
        for window, size in shapes:
            orders[f"{window} runs of {size}"] = {"shuffle": "blocks", "block_size": size, "window": window}
        for name, options in orders.items():
            scores = [train(Loader(dataset, BATCH, seed=n, **options), test, n) for n in range(rounds)]
            row(name, f"{np.mean(scores):.2f}", f"{np.std(scores, ddof=1) / len(scores) ** 0.5:.2f}")


def accuracy(args):
    shapes = product((64, 16, 4), (16, 1024))
    compare(*fashion("train"), fashion("t10k"), shapes, args.rounds)


def classes(args):
    shapes = (256, 16), (256, 128), (64, 2), (64, 16), (64, 128)
    compare(*pairs(*fashion("train")), pairs(*fashion("t10k")), shapes, args.rounds)


if __name__ == "__main__":
    parts = {"cold": cold, "accuracy": accuracy, "classes": classes}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="all by default")
    parser.add_argument("--rounds", type=int, default=5, help="timings, or seeds, of each kind")
    parser.add_argument("--file", help="keep the 4 GB file here, for the next run")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no part is called {min(unknown)}; choose from {', '.join(parts)}")
    torch.set_num_threads(1)
    for name in args.parts or parts:
        parts[name](args)
