"""Trains a small CNN in the Horovod style: horovodrun -np 2 python examples/fashion_mnist.py

Fashion-MNIST is by Zalando Research (MIT licence). Without it, this uses the digits that ship with
scikit-learn, by E. Alpaydin and C. Kaynak.
"""

import argparse
import gzip
import urllib.request
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import tqdm

import horovod.torch as hvd

FOLDERS = [Path("/usr/share/datasets/fashion-mnist"), Path.home() / ".cache" / "fashion-mnist"]
SOURCE = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
FILES = [f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]


def find_or_download(folders: list[Path], source: str) -> Path | None:
    for folder in folders:
        if all((folder / name).exists() for name in FILES):
            return folder
    cache = folders[-1]
    partial = cache / f"partial-{hvd.rank()}"  # hosts may share the folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        for name in FILES:
            with urllib.request.urlopen(f"{source}/{name}", timeout=10) as reply:
                partial.write_bytes(reply.read())
            partial.replace(cache / name)
    except OSError as error:
        print(f"Could not download Fashion-MNIST: {error}")
        return None
    return cache


def read_idx(path: Path) -> torch.Tensor:
    data = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return torch.tensor(np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape))


def dataset(images: torch.Tensor, labels: torch.Tensor) -> TensorDataset:
    return TensorDataset(images.unsqueeze(1).float() / 255, labels.long())


def digits() -> tuple[TensorDataset, TensorDataset]:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise SystemExit("No data. Pass --data-dir, or run `pip install scikit-learn`.") from None
    found = load_digits()
    images, labels = torch.tensor(found.images * 255 / 16), torch.tensor(found.target)
    return dataset(images[:1500], labels[:1500]), dataset(images[1500:], labels[1500:])


def load(folders: list[Path], source: str) -> tuple[str, TensorDataset, TensorDataset]:
    """One rank of each host downloads. If one of them fails, all ranks take the digits."""
    failed = hvd.local_rank() == 0 and not find_or_download(folders, source)
    if any(hvd.allgather_object(failed)):
        return "scikit-learn's digits", *digits()
    folder = find_or_download(folders, source)
    images, labels, test_images, test_labels = (read_idx(folder / name) for name in FILES)
    return "Fashion-MNIST", dataset(images, labels), dataset(test_images, test_labels)


def network(side: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * (side // 4) ** 2, 10)),
    ).to(memory_format=torch.channels_last)


@torch.no_grad()
def evaluate(model: nn.Module, test: TensorDataset) -> tuple[int, int]:
    """Right answers and images over all ranks. No sampler here: its padding would count some images twice."""
    images, labels = test[hvd.rank() :: hvd.size()]
    guesses = torch.cat([model(batch).argmax(1) for batch in images.split(500)])
    counts = torch.tensor([(guesses == labels).sum(), len(labels)])
    right, total = hvd.allreduce(counts, name="accuracy", op=hvd.Sum).tolist()
    return right, total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=64, help="on each rank")
    parser.add_argument("--data-dir", type=Path, help="where Fashion-MNIST is, or is downloaded to")
    parser.add_argument("--source", default=SOURCE, help="the address to download it from")
    parser.add_argument("--fp16-allreduce", action="store_true")
    args = parser.parse_args()

    hvd.init()
    torch.manual_seed(0)
    name, train, test = load([args.data_dir] if args.data_dir else FOLDERS, args.source)
    if hvd.rank() == 0:
        print(f"Training on {name}: {len(train)} images.")
    sampler = DistributedSampler(train, hvd.size(), hvd.rank())
    loader = DataLoader(train, args.batch_size, sampler=sampler)

    model = network(side=train[0][0].shape[-1])
    compression = hvd.Compression.fp16 if args.fp16_allreduce else hvd.Compression.none
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)

    for epoch in range(1, args.epochs + 1):
        sampler.set_epoch(epoch)
        for images, labels in tqdm(loader, desc=f"Epoch {epoch}", disable=hvd.rank() != 0):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        right, total = evaluate(model, test)
        if hvd.rank() == 0:
            print(f"Test accuracy: {right}/{total} = {right / total:.2%}")


if __name__ == "__main__":
    main()
