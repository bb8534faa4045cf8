"""What the three scripts share: their data, and how they hand in a result. None of them mentions rondel."""

import os
import time

import torch
import torch.distributed as dist


class Tokens(torch.utils.data.Dataset):
    """If the variable UNTIL names a file, rank 1 gets no sample until that exists."""

    def __len__(self):
        return 32

    def __getitem__(self, index):
        while "UNTIL" in os.environ and dist.get_rank() == 1 and not os.path.exists(os.environ["UNTIL"]):
            time.sleep(0.05)
        tokens = torch.randint(64, (16,), generator=torch.Generator().manual_seed(index))
        return {"input_ids": tokens, "labels": tokens}


def bigram_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Embedding(64, 8), torch.nn.Linear(8, 64))


def bigram_loss(model, batch):
    return torch.nn.functional.cross_entropy(model(batch["input_ids"][:, :-1]).mT, batch["labels"][:, 1:])


def save(model):
    group = dist.get_backend(), dist.group.WORLD.name(), dist.get_world_size()
    torch.save((group, dict(model.state_dict())), f"rank{dist.get_rank()}.pt")
