"""How long a `state.commit()` with checkpoints holds up training, against one copy of the state in memory.

    python benchmarks/commit.py [--dir DIR]          # or: rondel run -np 2 python benchmarks/commit.py

The copy is at its best: one call copies every tensor into memory that is already there. It is timed
while the writer is idle, before and after the commits, and those while it works.
"""

import argparse
import copy
import os
import statistics
import tempfile
import time

import torch
from torch import nn

import horovod.torch as hvd


def convolutional() -> nn.Module:
    """The tensors of ResNet-50: many, and most of them small."""
    layers, width = [nn.Conv2d(3, 64, 7, bias=False), nn.BatchNorm2d(64)], 64
    for inner, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes = [(width, inner, 1), (inner, inner, 3), (inner, 4 * inner, 1)]
            for shape in shapes + [(width, 4 * inner, 1)] * (block == 0):
                layers += [nn.Conv2d(*shape, bias=False), nn.BatchNorm2d(shape[1])]
            width = 4 * inner
    return nn.Sequential(*layers, nn.Linear(width, 1000))


def dense(width: int) -> nn.Module:
    return nn.Sequential(*[nn.Linear(width, width) for _ in range(4)])


MODELS = {
    "ResNet-50": convolutional,
    "4 layers of 2048": lambda: dense(2048),
    "4 layers of 256": lambda: dense(256),
}


@hvd.elastic.run
def measure(state: hvd.elastic.TorchState, rounds: int) -> tuple[int, dict[str, float]]:
    model, optimizer = state.model, state.optimizer
    tensors = [*model.state_dict().values(), *(t for each in optimizer.state.values() for t in each.values())]
    buffers = [tensor.clone() for tensor in tensors]
    ways = {
        "commit": state.commit,
        "copy": lambda: torch._foreach_copy_(buffers, tensors),
        "state_dict": lambda: (model.state_dict(), optimizer.state_dict()),
        "deepcopy": lambda: copy.deepcopy((model.state_dict(), optimizer.state_dict())),
    }
    times: dict[str, list[float]] = {name: [] for name in ways}
    for name in ("deepcopy", "state_dict", "copy", "commit", "copy"):
        for index in range(rounds + 3):
            time.sleep(0.02)  # a training step, which leaves the caches cold
            hvd.barrier()
            start = time.perf_counter()
            ways[name]()
            times[name] += [time.perf_counter() - start] * (index >= 3)
        state._job_checkpointer.flush()
    return sum(t.nbytes for t in tensors), {name: statistics.median(each) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", help="where to write (a temporary directory)")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    hvd.init()
    show = print if hvd.rank() == 0 else lambda _: None
    show("state, with Adam      MB  commit ms  copy ms  ratio  to deepcopy  state_dict() ms")
    for name, build in MODELS.items():
        model = build()
        optimizer = torch.optim.Adam(model.parameters())
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        optimizer.step()
        with tempfile.TemporaryDirectory(prefix="rondel-commit-", dir=options.dir) as directory:
            os.environ["RONDEL_CHECKPOINT_DIR"] = directory
            size, took = measure(hvd.elastic.TorchState(model, optimizer, step=0), options.rounds)
        ratio = took["commit"] / took["copy"]
        show(
            f"{name:18} {size / 1e6:5.0f} {took['commit'] * 1e3:10.2f} {took['copy'] * 1e3:8.2f} "
            f"{ratio:6.2f} {took['commit'] / took['deepcopy']:12.2f} {took['state_dict'] * 1e3:16.2f}"
        )


if __name__ == "__main__":
    main()
