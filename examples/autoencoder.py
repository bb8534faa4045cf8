"""Trains an autoencoder on CPUs in the Horovod style: horovodrun -np 2 python examples/autoencoder.py

autoencoder_ddp.py does the same with DistributedDataParallel.
"""

import argparse

import torch
from torch import nn

import horovod.torch as hvd
import rondel.cpu

BATCH = 200


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains an autoencoder on made-up signals.")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--choice", metavar="FILE", help="where the tuner's choice is saved, or read from")
    return parser.parse_args()


def autoencoder() -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(768, 576), nn.ReLU(), nn.Linear(576, 432), nn.ReLU(), nn.Linear(432, 324), nn.ReLU()),
        *(nn.Linear(324, 432), nn.ReLU(), nn.Linear(432, 576), nn.ReLU(), nn.Linear(576, 768)),
    )


def signals(rank: int, step: int) -> torch.Tensor:
    """A batch of sums of eight waves, so that there is something to compress."""
    waves = torch.sin(torch.arange(1, 9)[:, None] * torch.linspace(0, 2 * torch.pi, 768))
    return torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(step * 10_000 + rank)) @ waves / 2


def train(model: nn.Module, optimizer: torch.optim.Optimizer, rank: int, steps: int) -> None:
    for step in range(1, steps + 1):
        batch = signals(rank, step)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
        if rank == 0 and (step in (1, steps) or step % 50 == 0):
            print(f"step {step}: loss {loss.item():.4f}")


def main() -> None:
    args = arguments()
    hvd.init()
    torch.manual_seed(0)
    model = autoencoder()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    model, optimizer = rondel.cpu.optimize(model, optimizer, signals(hvd.rank(), 0), choice=args.choice)
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    train(model, optimizer, hvd.rank(), args.steps)


if __name__ == "__main__":
    main()
