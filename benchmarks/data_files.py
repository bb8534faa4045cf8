"""Writes the files that data.py reads."""

import atexit
import io
import os
import shutil
import struct
import tarfile
import tempfile
from functools import cache
from pathlib import Path

import google_crc32c
import numpy as np
from PIL import Image
from tfrecord import example_pb2

SHARDS = 8


@cache
def rows_folder(row_bytes, scale):
    """50 MB of rows times `scale`, kept until exit."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    rows = 50 * 10**6 * scale // SHARDS // row_bytes
    shard = np.random.default_rng(0).random((rows, row_bytes // 4), np.float32)
    for number in range(SHARDS):
        with open(f"{folder}/{number}.npy", "wb") as file:
            np.save(file, shard)
            file.flush()
            os.fsync(file.fileno())  # so that no write-back runs during a timing
    return folder


def framed(payload):
    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return checked(struct.pack("<Q", len(payload))) + checked(payload)


def write_records(folder, record_bytes, count):
    random, block = np.random.default_rng(0), []
    for _ in range(min(count // SHARDS, 5000)):
        example = example_pb2.Example()
        features = example.features.feature
        length = int((record_bytes - 70) * random.uniform(0.8, 1.2))
        features["image"].bytes_list.value.append(random.bytes(length))
        features["label"].int64_list.value.append(int(random.integers(1000)))
        features["box"].float_list.value.extend(random.random(4))
        block.append(framed(example.SerializeToString()))
    paths = [f"{folder}/train-{number}-of-{SHARDS}" for number in range(SHARDS)]
    shard = b"".join(block) * (count // SHARDS // len(block))
    for path in paths:
        with open(path, "wb") as file:
            file.write(shard)
            os.fsync(file.fileno())
    return paths


def encoded_pictures(suffix):
    random, frames = np.random.default_rng(0), []
    for _ in range(16):  # smooth shapes with grain compress about as photographs do
        smooth = Image.fromarray(random.integers(0, 256, (30, 40, 3), np.uint8)).resize((320, 240))
        pixels = (np.asarray(smooth) + random.normal(0, 4, (240, 320, 3))).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(encoded := io.BytesIO(), suffix, quality=85)
        frames.append(encoded.getvalue())
    return frames


def write_frames(root, suffix, videos):
    frames = encoded_pictures(suffix)
    for video in range(videos):
        (folder := Path(root, f"class{video % 4}", f"video{video}")).mkdir(parents=True)
        for number, frame in enumerate(frames):
            (folder / f"{number:03}.{suffix}").write_bytes(frame)


def write_tars(folder, payloads, count):
    paths = [f"{folder}/{number}.tar" for number in range(SHARDS)]
    with tarfile.open(paths[0], "w", format=tarfile.USTAR_FORMAT) as archive:
        for number in range(count // SHARDS):
            for suffix, data in ("jpg", payloads[number % len(payloads)]), ("cls", b"7"):
                (info := tarfile.TarInfo(f"{number:07}.{suffix}")).size = len(data)
                archive.addfile(info, io.BytesIO(data))
    for path in paths[1:]:
        shutil.copy(paths[0], path)
    return paths


def write_tokens(path, megabytes):
    Path(path).write_bytes(np.random.default_rng(0).bytes(10**6) * megabytes)
    return path
