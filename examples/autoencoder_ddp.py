"""Trains the autoencoder with DistributedDataParallel: rondel run -np 2 python examples/autoencoder_ddp.py"""

import torch
import torch.distributed as dist
from autoencoder import arguments, autoencoder, signals, train
from torch.nn.parallel import DistributedDataParallel

import rondel.backend
import rondel.cpu


def main() -> None:
    args = arguments()
    dist.init_process_group("rondel")
    torch.manual_seed(0)
    model = autoencoder()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    model, optimizer = rondel.cpu.optimize(model, optimizer, signals(dist.get_rank(), 0), choice=args.choice)
    train(
        DistributedDataParallel(model, gradient_as_bucket_view=True), optimizer, dist.get_rank(), args.steps
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
