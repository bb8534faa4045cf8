"""Writes one of each thing that users can pickle or store, with the rondel that is installed.

rondel run -np 2 python tests/released/store.py tests/released/COMMIT
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tfrecord.writer import TFRecordWriter
from torch import nn

import horovod.torch as hvd
import rondel
from horovod.common.exceptions import HostsUpdatedInterrupt
from rondel import data

HERE = "/proc/self/cwd"  # datasets keep absolute paths, and this one is right in any checkout
CHOICE = ["onednn_linear", "vector_pooling", "channels_last", "fused_optimizer"]


def trained(model, optimizer, inputs):
    model(inputs).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def models():
    torch.manual_seed(0)
    inputs = torch.rand(2, 1, 4, 4)
    tuned = nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2, 2))
    fused = torch.optim.Adam(tuned.parameters(), lr=0.5)
    rondel.cpu.optimize(tuned, fused, choice=CHOICE)
    trained(tuned, fused, inputs)
    yield "tuned_model", {"model": tuned, "optimizer": fused, "inputs": inputs, "outputs": tuned(inputs)}

    normalised = nn.Sequential(hvd.SyncBatchNorm(1))
    normalised(torch.tensor([[0.0], [2.0]]) + 4 * hvd.rank())
    yield "sync_batch_norm", normalised

    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5))
    trained(model, optimizer, torch.ones(1))
    yield "optimizer", {"model": model, "optimizer": optimizer, "state_dict": optimizer.state_dict()}

    sampler = hvd.elastic.ElasticSampler(range(10), seed=3)
    sampler.set_epoch(2)
    sampler.record_batch(0, 2)
    sampler.reset()
    yield "sampler", {"sampler": sampler, "state_dict": sampler.state_dict(), "left": list(sampler)}
    yield "torch_state", hvd.elastic.TorchState(model, optimizer, sampler=sampler)


def values():
    yield "process_sets", [hvd.global_process_set, hvd.add_process_set([1])]
    yield "options", [hvd.Compression.none, hvd.Compression.fp16, hvd.Compression.bf16, hvd.Sum, hvd.Adasum]
    kinds = rondel.HorovodInternalError, rondel.MismatchError, rondel.DeadlockError, rondel.PeerError
    kinds += hvd.elastic.CheckpointError, data.DataError
    yield "errors", [*(kind("why") for kind in kinds), HostsUpdatedInterrupt(True)]


def write_checkpoint():
    """Two steps of three, with dropout. The weights after the third are in checkpoint_weights.pt."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 4), nn.Dropout(), nn.Linear(4, 1))
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()))
    loader = data.Loader(torch.arange(12.0)[:, None], batch_size=2)
    torch.manual_seed(hvd.rank())

    @hvd.elastic.run
    def train(state):
        for batch in loader:
            trained(model, optimizer, batch)
            state.step += 1
            if state.step == 2:
                state.commit()

    os.environ["RONDEL_CHECKPOINT_DIR"] = "checkpoints"
    train(hvd.elastic.TorchState(model, optimizer, loader=loader, step=0))
    del os.environ["RONDEL_CHECKPOINT_DIR"]
    if hvd.rank() == 0:
        os.remove("checkpoints/lock")
        torch.save(model.state_dict(), "checkpoint_weights.pt")


def write_data():
    np.save("rows.npy", np.arange(6).reshape(3, 2))
    writer = TFRecordWriter("shard.tfrecord")
    for number in range(3):
        writer.write({"numbers": (list(range(number + 1)), "int")})
    writer.close()
    subprocess.run([sys.executable, "-m", "rondel", "index", "shard.tfrecord"], check=True)
    Path("frames/class/video").mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (1, 1), (1, 2, 3)).save("frames/class/video/0.png")


def datasets():
    loader = data.Loader(list(range(10)), batch_size=2, seed=1, rank=0, world_size=1)
    yield "loader", {"first_epoch": [batch.tolist() for batch in loader], "loader": loader}
    parts = data.split(list(range(10)), 0.3, seed=1)
    yield "split", {"parts": parts, "items": [list(part) for part in parts]}
    records = data.TFRecordDataset(f"{HERE}/shard.tfrecord")
    yield "record", records[1]
    yield "tfrecord_dataset", records
    yield "npy_dataset", data.NpyDataset(f"{HERE}/rows.npy")
    yield "frame_dataset", data.FrameDataset(f"{HERE}/frames", clip_length=1)


if __name__ == "__main__":
    hvd.init()
    os.chdir(sys.argv[1])
    write_checkpoint()
    for name, value in (*models(), *values()):
        if hvd.rank() == 0:
            torch.save(value, f"{name}.pt")
    if hvd.rank() == 0:
        write_data()
        for name, value in datasets():
            Path(f"{name}.pickle").write_bytes(pickle.dumps(value))
