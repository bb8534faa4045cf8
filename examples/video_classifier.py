"""Train a video classifier on folders of frames, laid out as root/class/video/frame.jpg.

    horovodrun -np 2 python examples/video_classifier.py [root]

Without a path it trains on generated videos of a drifting pattern, whose direction no single frame shows.
Needs rondel[images].
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import simplejpeg
import torch
from torch import nn
from torch.nn import functional as F

import horovod.torch as hvd
from rondel.data import FrameDataset, Loader, split


def write_videos(root):
    random = np.random.default_rng(0)
    for name, axis, speed in ("left", 1, -2), ("right", 1, 2), ("up", 0, -2), ("down", 0, 2):
        for video in range(20):
            (folder := Path(root, name, f"video{video}")).mkdir(parents=True)
            pattern = random.choice(np.uint8([0, 255]), (4, 4, 1)).repeat(8, 0).repeat(8, 1).repeat(3, 2)
            for frame in range(24):
                moved = np.roll(pattern, speed * frame, axis)
                (folder / f"{frame}.jpg").write_bytes(simplejpeg.encode_jpeg(moved))
    return root


def main(args, scratch):
    hvd.init()
    device = torch.device("cuda", hvd.local_rank()) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)

    def prepare(clip):  # uint8 T x C x H x W to float (T * C) x size x size
        clip = F.interpolate(clip, (args.size, args.size), mode="bilinear", antialias=True)
        return clip.flatten(0, 1) / 128 - 1

    dataset = FrameDataset(args.root or write_videos(scratch), args.clip_length, transform=prepare)
    train, validation = split(dataset, 0.2)  # by video, so no validation clip has a twin in training
    train = Loader(train, args.batch_size, num_workers=args.workers)
    validation = Loader(validation, args.batch_size, shuffle=False, num_workers=args.workers)

    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3 * args.clip_length, 32, 5, stride=2), nn.GroupNorm(4, 32), nn.ReLU()),
        *(nn.Conv2d(32, 32, 3, stride=2), nn.GroupNorm(4, 32), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, len(dataset.classes))),
    ).to(device)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), 3e-3), model.named_parameters())

    for epoch in range(args.epochs):
        for clips, labels in train:
            optimizer.zero_grad()
            F.cross_entropy(model(clips.to(device)), labels.to(device)).backward()
            optimizer.step()
        # Ranks may take different numbers of validation steps, so they add up their counts at the end.
        with torch.no_grad():
            right = sum(int((model(x.to(device)).argmax(1).cpu() == y).sum()) for x, y in validation)
        right = hvd.allreduce(torch.tensor(right), op=hvd.Sum)
        if hvd.rank() == 0:
            print(f"epoch {epoch}: {right} of {len(validation.dataset)} validation clips right")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root", nargs="?", help="the folder that holds one folder for each class")
    parser.add_argument("--clip-length", type=int, default=4)
    parser.add_argument("--size", type=int, default=32, help="frames are resized to this height and width")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=8, help="per rank")
    parser.add_argument("--workers", type=int, default=1, help="per rank")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), scratch)
