"""What bfloat16 does to training: the same seeds and batches with it and without, in one process."""

import argparse
from functools import partial
from itertools import islice

import torch

import cpu_models
import learning
import rondel.cpu


def resnet18():
    model = cpu_models.resnet18()
    model[0], model[-1] = cpu_models.convolution(1, 64, 7, 2), torch.nn.Linear(512, 10)
    return model


ADAM = partial(torch.optim.AdamW, lr=1e-3)
TASKS = {  # scored by test accuracy in percent, and by test loss
    "ResNet-18": learning.Task(resnet18, ADAM, learning.pictures, 32, learning.accuracy),
    "transformer": learning.Task(partial(learning.Transformer, 256), ADAM, learning.text, 8, learning.loss),
}


def train(task, seed, steps, choice):
    torch.manual_seed(seed)
    model = task.model()
    model, optimizer = rondel.cpu.optimize(model, task.optimizer(model.parameters()), choice=choice)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for inputs, targets in islice(learning.batches(task, seed, 0, 1), steps):
        optimizer.zero_grad()
        learning.loss(model(inputs), targets).backward()
        optimizer.step()
        schedule.step()
    return learning.evaluate(task, model)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=200)
    args, common = parser.parse_args(), ["keep_memory", "fused_optimizer"]
    for name in args.models:
        for seed in args.seeds:
            plain, coarse = (
                train(TASKS[name], seed, args.steps, common + more) for more in ([], ["bfloat16"])
            )
            print(f"{name}, seed {seed}: float32 {plain:.4f}, bfloat16 {coarse:.4f}", flush=True)


if __name__ == "__main__":
    main()
