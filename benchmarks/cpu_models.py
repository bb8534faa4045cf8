"""Two larger models, beside those of models.py."""

from functools import partial

import torch
from torch import nn

from models import SGD, Task

WORDS, LENGTH, WIDTH = 1000, 64, 256


def convolution(inputs, outputs, size, stride):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.main = nn.Sequential(
            convolution(inputs, outputs, 3, stride),
            nn.ReLU(inplace=True),
            convolution(outputs, outputs, 3, 1),
        )
        self.skip = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x):
        return self.main(x).add_(self.skip(x)).relu_()


def resnet18():
    widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
    return nn.Sequential(
        *(convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)),
        *map(Residual, widths, widths[1:]),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)),
    )


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, "gelu", batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(WIDTH, WORDS)

    def forward(self, words):
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        return self.head(self.layers(self.words(words) + self.places, mask, is_causal=True)).flatten(0, 1)


def photos(generator):
    return torch.randn(8, 3, 112, 112, generator=generator), torch.randint(1000, (8,), generator=generator)


def sentences(generator):
    words = torch.randint(WORDS, (8, LENGTH + 1), generator=generator)
    return words[:, :-1], words[:, 1:].flatten()


LARGER = {
    "ResNet-18": Task(resnet18, photos, nn.functional.cross_entropy, SGD),
    "transformer": Task(
        Transformer, sentences, nn.functional.cross_entropy, partial(torch.optim.AdamW, lr=1e-4)
    ),
}
