"""rondel.data beside DataLoader, WebDataset and the `tfrecord` package, on files in the page cache.

    python benchmarks/data.py [wait] [start] [npy] [tfrecord] [frames] [pictures] [tokens] [build]

Files are generated under TMPDIR (2.2 GB at most). Every contender is tried
with several worker counts, and its best one counts.
"""

import argparse
import io
import multiprocessing
import os
import tempfile
import time
import timeit
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from functools import partial

import numpy as np
import psutil
import torch
import webdataset
from torch.utils.data import DataLoader, IterableDataset

from data_files import (
    SHARDS,
    encoded_pictures,
    rows_folder,
    write_frames,
    write_records,
    write_tars,
    write_tokens,
)
from data_peers import (
    MappedRows,
    MappedWindows,
    PathArray,
    PathList,
    PeerRecords,
    PillowClips,
    PillowPictures,
    TunedRows,
    with_pillow,
)
from rondel.cli import index
from rondel.data import (
    FrameDataset,
    ImageDataset,
    Loader,
    NpyDataset,
    TarDataset,
    TFRecordDataset,
    TokenDataset,
    decode_image,
)

CORES = min(len(os.sched_getaffinity(0)), 8)
SCALES = (1, 10)
BATCH = 256


def table(title, *columns):
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def torch_loader(dataset, batch_size, workers, **options):
    if workers:
        options = {
            "persistent_workers": True,
            "prefetch_factor": 4,
            "multiprocessing_context": "fork",
        } | options
    else:
        options.pop("worker_init_fn", None)
    shuffle = not isinstance(dataset, IterableDataset)
    return DataLoader(dataset, batch_size, shuffle=shuffle, num_workers=workers, drop_last=True, **options)


def rondel_loader(dataset, batch_size, workers, persistent_workers=True):
    return Loader(
        dataset, batch_size, num_workers=workers, drop_last=True, persistent_workers=persistent_workers
    )


def rate(loader, seconds):
    """Samples a second, after a warm-up, in the best of three windows."""

    def forever():
        while True:
            yield from loader

    batches, rates = forever(), []
    next(batches)
    for _ in range(4):
        count, began = 0, time.perf_counter()
        while (spent := time.perf_counter() - began) < seconds:
            _held = next(batches)  # as in a for loop, a batch lives until the next has come
            count += loader.batch_size
        rates.append(count / spent)
    return max(rates[1:])


def best(make, seconds=0.15, workers=(0, CORES)):
    """The highest rate over worker counts, and that rate in words."""
    speed, count = max((rate(make(count), seconds), count) for count in workers)
    return speed, f"{speed:,.0f} ({count})"


# Rows of .npy files


def copy_rate(row_bytes):
    source = np.ones(200 * 10**6, np.uint8)
    target, times = source.copy(), []
    for _ in range(5):
        began = time.perf_counter()
        np.copyto(target, source)
        times.append(time.perf_counter() - began)
    return len(source) / row_bytes / min(times)


def npy():
    columns = "rondel (workers)", "DataLoader (workers)", "Ratio", "Of a memory copy"
    table("Fully shuffled .npy rows a second, batches of 256", "Rows", *columns)
    for row_bytes in 3072, 128:
        for scale in SCALES:
            folder = rows_folder(row_bytes, scale)
            ours, ours_text = best(partial(rondel_loader, NpyDataset(folder), BATCH), workers=[0])
            rows = TunedRows(folder)
            peer, peer_text = best(partial(torch_loader, rows, BATCH, worker_init_fn=rows.touch))
            copied = ours / copy_rate(row_bytes)
            cells = ours_text, peer_text, f"{ours / peer:.1f}x", f"{copied:.0%}"
            row(f"{row_bytes} B, {50 * scale} MB", *cells)


def waits(loader, epochs):
    """Microseconds of waiting in a typical epoch: for the first batch, the median and the longest other."""
    figures, began = [], time.perf_counter()
    for _ in range(epochs):
        times = []
        for _batch in loader:
            times.append((time.perf_counter() - began) * 1e6)
            time.sleep(0.001)  # a training step on a GPU
            began = time.perf_counter()
        figures.append(times)
    return np.median(
        [(first, np.median(rest), max(rest), first + sum(rest)) for first, *rest in figures[1:]], axis=0
    )


def wait():
    columns = "First batch", "Other batches: median", "Longest", "The whole epoch"
    table("Wait in microseconds from the second epoch on, 3 KB rows, 1 ms a step", "Loader", "Data", *columns)
    for scale in SCALES:
        ours, own = (kind(rows_folder(3072, scale)) for kind in (NpyDataset, TunedRows))
        for name, make, dataset, workers, keep in (
            ("rondel, NpyDataset", rondel_loader, ours, 0, None),
            ("rondel, NpyDataset", rondel_loader, ours, CORES, None),
            ("rondel, own class", rondel_loader, own, CORES, None),
            ("DataLoader, own class", torch_loader, own, CORES, False),
            ("rondel, own class, persistent", rondel_loader, own, CORES, True),
            ("DataLoader, own class, persistent", torch_loader, own, CORES, True),
        ):
            times = waits(make(dataset, BATCH, workers, persistent_workers=keep), 4 if scale > 1 else 10)
            row(f"{name}, {workers} workers", f"{50 * scale} MB", *(f"{each:,.0f}" for each in times))


def first_epoch(build, make, repeats):
    """Milliseconds until the first batch, and megabytes private to a worker after an epoch."""
    warnings.simplefilter("ignore")
    dataset, times = build(), []
    for _ in range(repeats):
        loader = batches = None  # stops the last round's workers
        began = time.perf_counter()
        batches = iter(loader := make(dataset, BATCH, 2))
        next(batches)
        times.append(time.perf_counter() - began)
    for _ in batches:
        pass
    # Clean pages of a mapped file are the page cache's, not the worker's.
    maps = (psutil.Process(worker.pid).memory_maps() for worker in multiprocessing.active_children())
    private = max(sum(each.private_dirty for each in one) for one in maps)
    del loader
    return min(times) * 1e3, private / 1e6


def start():
    columns = "First batch, ms: 1x", "10x", "Private MB a worker: 1x", "10x"
    table("The first epoch in a spawned rank, 2 workers", "Dataset (1x)", "Loader", *columns)
    inherited = partial(torch_loader, multiprocessing_context=None)
    small, large = (rows_folder(3072, scale) for scale in SCALES)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as rank:
        own = "own class of np.load maps (50 MB)", [partial(MappedRows, small), partial(MappedRows, large)]
        paths = "own list of paths (100,000)", [partial(PathList, 10**5), partial(PathList, 10**6)]
        array = "own array of paths (100,000)", [partial(PathArray, 10**5), partial(PathArray, 10**6)]
        ours = "NpyDataset (50 MB)", [partial(NpyDataset, small), partial(NpyDataset, large)]
        for (what, builds), name, make, repeats in (
            (ours, "rondel", rondel_loader, 5),
            (own, "rondel", rondel_loader, 5),
            (own, "DataLoader, fork", torch_loader, 5),
            (own, "DataLoader, as it comes", inherited, 1),
            (paths, "rondel", rondel_loader, 5),
            (paths, "DataLoader, fork", torch_loader, 5),
            (array, "rondel", rondel_loader, 5),
        ):
            results = [rank.submit(first_epoch, build, make, repeats).result() for build in builds]
            times, sizes = zip(*results, strict=True)
            row(what, name, *(f"{value:,.0f}" for value in (*times, *sizes)))


# TFRecord


def tfrecord():
    columns = "rondel (workers)", "tfrecord (workers)", "Ratio"
    table("TFRecord records a second; only rondel shuffles fully and verifies checksums", "Records", *columns)
    for record_bytes, count, batch_size in (110_000, 1000, 32), (100, 200_000, BATCH):
        for scale in SCALES:
            with tempfile.TemporaryDirectory() as folder:
                paths = write_records(folder, record_bytes, count * scale)
                ours, ours_text = best(partial(rondel_loader, TFRecordDataset(folder), batch_size))
                peer, peer_text = best(partial(torch_loader, PeerRecords(paths), batch_size))
            row(f"{count * scale:,} of {record_bytes:,} B", ours_text, peer_text, f"{ours / peer:.1f}x")


# Frames


def frames():
    columns = "rondel (workers)", "Pillow under DataLoader (workers)", "Ratio"
    table("Clips a second: 4 frames of 320x240, batches of 4", "Frames", *columns)
    for suffix, videos, seconds in ("jpeg", 40, 0.25), ("png", 16, 0.4):
        for scale in SCALES:
            with tempfile.TemporaryDirectory() as root:
                write_frames(root, suffix, videos * scale)
                ours, ours_text = best(partial(rondel_loader, FrameDataset(root), 4), seconds)
                peer, peer_text = best(partial(torch_loader, PillowClips(root), 4), seconds)
            row(f"{videos * scale * 16:,} {suffix.upper()}", ours_text, peer_text, f"{ours / peer:.1f}x")


# Pictures, in folders and in tar shards


def pictures():
    def ours(sample):
        return decode_image(sample["jpg"]), int(sample["cls"])

    def pillow(sample):
        return with_pillow(io.BytesIO(sample["jpg"])), int(sample["cls"])

    def stream(paths, decode):
        shards = webdataset.WebDataset(paths, shardshuffle=SHARDS).repeat().shuffle(100)
        return shards.map(decode or (lambda sample: (sample["jpg"], sample["cls"])))

    table("JPEGs of 320x240 a second, batches of 32", "Data", "rondel (workers)", "Peer (workers)", "Ratio")
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as folder:
        write_frames(root, "jpeg", 400)
        paths = write_tars(folder, encoded_pictures("jpeg"), 6400)
        for name, dataset, peer in (
            ("folders; Pillow under DataLoader", ImageDataset(root), PillowPictures(root)),
            ("tar, as bytes; WebDataset", TarDataset(paths), stream(paths, None)),
            (
                "tar, decoded; WebDataset with Pillow",
                TarDataset(paths, transform=ours),
                stream(paths, pillow),
            ),
            (
                "tar, decoded; WebDataset with decode_image",
                TarDataset(paths, transform=ours),
                stream(paths, ours),
            ),
        ):
            speed, text = best(partial(rondel_loader, dataset, 32), 0.25)
            peer_speed, peer_text = best(partial(torch_loader, peer, 32), 0.25)
            row(name, text, peer_text, f"{speed / peer_speed:.1f}x")


# Tokens


def tokens():
    table("Token windows a second, of 200 MB of uint16", "Batch", "rondel", "DataLoader (workers)", "Ratio")
    with tempfile.TemporaryDirectory() as folder:
        path = write_tokens(f"{folder}/train.bin", 200)
        for length, batch_size in (256, 64), (1024, 32), (4096, 8):
            dataset = TokenDataset(path, length, dtype="uint16")
            ours, ours_text = best(partial(rondel_loader, dataset, batch_size), workers=[0])
            peer, peer_text = best(partial(torch_loader, MappedWindows(path, length), batch_size))
            row(f"{batch_size} of {length}", ours_text, peer_text, f"{ours / peer:.1f}x")


# Starting


def build():
    def indexed(kind, paths):
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            index.main(paths)
        return partial(kind, paths, [f"{path}.idx" for path in paths])

    def in_folders(folder, scale):
        write_frames(folder, "jpeg", 40 * scale)
        return partial(ImageDataset, folder)

    kinds = {
        "TarDataset, 4,000 samples, indexed": lambda at, n: indexed(
            TarDataset, write_tars(at, [b"x"], 4000 * n)
        ),
        "TokenDataset, 20 MB": lambda at, n: partial(
            TokenDataset, write_tokens(f"{at}/a", 20 * n), 1024, dtype="u2"
        ),
        "NpyDataset, 50 MB": lambda _, n: partial(NpyDataset, rows_folder(3072, n)),
        "TFRecordDataset, 20,000 records, indexed": lambda at, n: indexed(
            TFRecordDataset, write_records(at, 100, 20_000 * n)
        ),
        "ImageDataset, 640 pictures": in_folders,
    }
    table("Milliseconds to build a dataset and get its first batch of 32", "Dataset (1x)", "1x", "10x")
    for name, write in kinds.items():
        cells = []
        for scale in SCALES:
            with tempfile.TemporaryDirectory() as folder:
                make = write(folder, scale)
                cells.append(
                    min(timeit.repeat(lambda make=make: next(iter(Loader(make(), 32))), number=1, repeat=5))
                )
        row(name, *(f"{each * 1e3:.1f}" for each in cells))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (wait, start, npy, tfrecord, frames, pictures, tokens, build)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="all of them by default")
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"no part is called {min(unknown)}; choose from {', '.join(parts)}")
    warnings.filterwarnings("ignore", module="tfrecord")
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    torch.set_num_threads(1)  # faster for DataLoader: stacking small rows does not pay for a second thread
    for name in chosen:
        parts[name]()
