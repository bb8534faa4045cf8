"""Training that survives lost ranks, new hosts, kills and time limits.

rondel run -np 2 --checkpoint-dir checkpoints python elastic_training.py    # stop it, and run it again
rondel run -np 3 --min-np 1 python elastic_training.py                      # kill one of its ranks
"""

import argparse

import torch

import horovod.torch as hvd

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=50)
epochs = parser.parse_args().epochs

hvd.init()
torch.manual_seed(0)
inputs = torch.randn(4096, 32)
dataset = torch.utils.data.TensorDataset(inputs, (inputs @ torch.randn(32, 10)).argmax(1))
sampler = hvd.elastic.ElasticSampler(dataset)
loader = torch.utils.data.DataLoader(dataset, batch_size=32, sampler=sampler)

model = torch.nn.Sequential(torch.nn.Linear(32, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02 * hvd.size(), momentum=0.9)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())


def rescale_learning_rate():
    for group in optimizer.param_groups:
        group["lr"] = 0.02 * hvd.size()


@hvd.elastic.run
def train(state):
    while state.epoch < epochs:
        for index, (batch, labels) in enumerate(loader):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch), labels).backward()
            optimizer.step()
            sampler.record_batch(index, len(batch))
            if index % 10 == 9:
                state.commit()
        state.epoch += 1
        sampler.set_epoch(state.epoch)
        state.commit()
        if hvd.rank() == 0:
            accuracy = (model(inputs).argmax(1) == dataset.tensors[1]).float().mean()
            print(f"epoch {state.epoch} on {hvd.size()} ranks: accuracy {accuracy:.3f}")


state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, epoch=0)
state.register_reset_callbacks([rescale_learning_rate])
train(state)
