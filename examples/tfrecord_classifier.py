"""Train an image classifier on TFRecord shards with ImageNet's feature names.

    horovodrun -np 2 python examples/tfrecord_classifier.py
    horovodrun -np 8 python examples/tfrecord_classifier.py "train/*" --index "idx/train/*" --classes 1001

Without a path it trains on generated pictures of stripes. The usual ImageNet shards number their labels
from 1 to 1000, hence 1001 classes. Needs rondel[images].
"""

import argparse
import struct
import tempfile
from pathlib import Path

import google_crc32c
import numpy as np
import simplejpeg
import torch
from torch import nn
from torch.nn import functional as F

import horovod.torch as hvd
from rondel.data import Loader, TFRecordDataset, decode_image, split


def write_stripes(folder):
    """Write four shards. The label says which way the stripes run."""

    def field(number, body):  # protobuf: a tag, the length as a varint (here two bytes), the body
        return bytes([number << 3 | 2, len(body) & 127 | 128, len(body) >> 7]) + body

    def feature(name, kind, value):
        return field(1, field(1, name) + field(2, field(kind, field(1, value))))

    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    random = np.random.default_rng(0)
    y, x = np.mgrid[:48, :48]
    for number in range(640):
        label = int(random.integers(4))
        wave = np.sin([x, y, x + y, x - y][label] * random.uniform(0.4, 0.8) + random.uniform(0, 6))
        jpeg = simplejpeg.encode_jpeg((128 + wave[..., None] * random.uniform(40, 120, 3)).astype(np.uint8))
        example = field(
            1, feature(b"image/encoded", 1, jpeg) + feature(b"image/class/label", 3, bytes([label]))
        )
        with Path(folder, f"train-{number % 4}-of-4").open("ab") as shard:
            shard.write(checked(struct.pack("<Q", len(example))) + checked(example))
    return folder


def main(args, scratch):
    hvd.init()
    device = torch.device("cuda", hvd.local_rank()) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)

    def prepare(record):
        image = decode_image(record["image/encoded"][0])
        image = F.interpolate(image[None], (args.size, args.size), mode="bilinear", antialias=True)[0]
        return image, record["image/class/label"][0]

    dataset = TFRecordDataset(args.shards or write_stripes(scratch), index=args.index, transform=prepare)
    train, validation = split(dataset, 0.1)
    train = Loader(train, args.batch_size, num_workers=args.workers)
    validation = Loader(validation, args.batch_size, shuffle=False, num_workers=args.workers)

    torch.manual_seed(0)
    layers = []
    for before, after in (3, 16), (16, 32), (32, 64):
        layers += [nn.Conv2d(before, after, 3, stride=2, padding=1), nn.GroupNorm(4, after), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, args.classes)).to(
        device
    )
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), 3e-3), model.named_parameters())

    for epoch in range(args.epochs):
        for images, labels in train:
            optimizer.zero_grad()
            F.cross_entropy(model(images.to(device) / 128 - 1), labels.to(device)).backward()
            optimizer.step()
        # Ranks may take different numbers of validation steps, so they add up their counts at the end.
        with torch.no_grad():
            right = sum(
                int((model(x.to(device) / 128 - 1).argmax(1).cpu() == y).sum()) for x, y in validation
            )
        right = hvd.allreduce(torch.tensor(right), op=hvd.Sum)
        if hvd.rank() == 0:
            print(f"epoch {epoch}: {right} of {len(validation.dataset)} validation images right")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shards", nargs="?", help="a pattern, a folder or a file")
    parser.add_argument("--index", help="the shards' index files, from `rondel index` or DALI")
    parser.add_argument("--classes", type=int, default=4, help="the highest label, plus one")
    parser.add_argument("--size", type=int, default=32, help="images are resized to this height and width")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=16, help="per rank")
    parser.add_argument("--workers", type=int, default=1, help="per rank")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), scratch)
