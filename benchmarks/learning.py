"""Tasks with real data, on which the ways of training across hosts are scored.

Fashion-MNIST is by Zalando Research (MIT licence). The text is the part of Python's reference that ships with
it, by the Python Software Foundation.
"""

import gzip
from collections.abc import Callable
from functools import cache, partial
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
CONTEXT = 64


class Task(NamedTuple):
    model: Callable
    optimizer: Callable
    data: Callable  # from "train" or "test" to (inputs, targets)
    batch: int  # of one rank
    score: Callable  # from outputs and targets to a mean over them


@cache
def pictures(part):
    def read(kind, header):
        path = FASHION_MNIST / f"{'t10k' if part == 'test' else part}-{kind}-ubyte.gz"
        return torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8)[header:]

    return read("images-idx3", 16).view(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long()


@cache
def text(part):
    from pydoc_data.topics import topics

    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))  # topics repeat each other
    data = torch.tensor([*" ".join(" ".join(paragraphs).split()).encode("ascii", "ignore")])
    rows = data.unfold(0, CONTEXT + 1, CONTEXT)
    rows = rows[(torch.arange(len(rows)) % 10 == 0) == (part == "test")]
    return rows[:, :-1], rows[:, 1:]


def mlp():
    layers = ((nn.Linear(*widths), nn.ReLU()) for widths in pairwise((784, 576, 432, 324, 432, 576, 10)))
    return nn.Sequential(nn.Flatten(), *chain.from_iterable(layers))[:-1]


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5, 2, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(800, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


class Transformer(nn.Module):
    """Predicts the next character."""

    def __init__(self, width=64):
        super().__init__()
        self.characters, self.places = nn.Embedding(128, width), nn.Embedding(CONTEXT, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))

    def forward(self, characters):
        hidden = self.characters(characters) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


def loss(outputs, targets):
    return nn.functional.cross_entropy(outputs.flatten(0, -2), targets.flatten())


def accuracy(outputs, targets):
    return 100 * (outputs.argmax(1) == targets).float().mean()


TASKS = {
    "MLP": Task(mlp, partial(torch.optim.Adam, lr=1e-3), pictures, 200, accuracy),
    "CNN": Task(cnn, partial(torch.optim.SGD, lr=0.05, momentum=0.9), pictures, 64, accuracy),
    "transformer": Task(Transformer, partial(torch.optim.AdamW, lr=5e-3), text, 8, loss),
}


def batches(task, seed, rank, ranks):
    """Without end. All ways see the same ones."""
    (inputs, targets), generator = task.data("train"), torch.Generator().manual_seed(seed)
    while True:
        for indices in torch.randperm(len(inputs), generator=generator).split(ranks * task.batch)[:-1]:
            yield inputs[indices[rank::ranks]], targets[indices[rank::ranks]]


@torch.no_grad()
def evaluate(task, model):
    inputs, targets = task.data("test")
    outputs = torch.cat([*map(model.eval(), inputs.split(250))])
    model.train()
    return task.score(outputs, targets).item()
