"""The models whose training steps are timed."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import nn


class Task(NamedTuple):
    model: Callable
    batch: Callable  # from a generator to (inputs, targets) for one rank
    loss: Callable
    optimizer: Callable


def autoencoder():
    widths = 768, 576, 432, 324, 432, 576, 768
    layers = chain.from_iterable((nn.Linear(*widths[i : i + 2]), nn.ReLU()) for i in range(6))
    return nn.Sequential(*layers)[:-1]


def mnist_cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(10, 20, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(320, 50), nn.ReLU(), nn.Linear(50, 10)),
    )


def lenet():
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def vectors(generator):
    return (torch.rand(200, 768, generator=generator),) * 2


def pictures(shape, generator):
    return torch.randn(64, *shape, generator=generator), torch.randint(10, (64,), generator=generator)


SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
TASKS = {
    "autoencoder": Task(autoencoder, vectors, nn.functional.mse_loss, partial(torch.optim.Adam, lr=1e-4)),
    "MNIST CNN": Task(mnist_cnn, partial(pictures, (1, 28, 28)), nn.functional.cross_entropy, SGD),
    "LeNet": Task(lenet, partial(pictures, (3, 32, 32)), nn.functional.cross_entropy, SGD),
}
