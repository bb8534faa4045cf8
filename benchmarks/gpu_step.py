"""Times a ResNet-50 step on every GPU of this machine, through both doors and through DDP on NCCL.

It starts one rank for each GPU, or runs as a rank of a job that a launcher has started. One rank would reduce
nothing, so on a single GPU two take turns, and NCCL joins them by sockets. The exit status is 1 if a door's
speed is under 0.98 of DDP's, or if its replicas differ.
"""

import argparse
import copy
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import horovod.torch as hvd
import rondel.backend  # noqa: F401
from rondel.bootstrap import placement

PEER, TARGET = "DDP on NCCL", 0.98


def convolution(inputs, outputs, kernel, stride=1):
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.main = nn.Sequential(
            *(convolution(inputs, width, 1), nn.ReLU(inplace=True)),
            *(convolution(width, width, 3, stride), nn.ReLU(inplace=True)),
            convolution(width, 4 * width, 1),
        )
        self.skip = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x):
        return self.main(x).add_(self.skip(x)).relu_()


def resnet50(width=64):
    """161 tensors, and at the full width 25,557,032 parameters."""
    layers, inputs = [convolution(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], width
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
            inputs = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


def trainer(model, group, images, labels):
    """With a `group` the model is wrapped in DDP at its fastest, and without one the optimizer is wrapped."""
    net, optimizer = model, torch.optim.SGD(model.parameters(), 0.001, 0.9)
    if group:
        options = {"broadcast_buffers": False, "gradient_as_bucket_view": True}
        net = nn.parallel.DistributedDataParallel(model, process_group=group, **options)
    else:
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

    def train(steps):
        torch.cuda.synchronize()
        hvd.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = nn.functional.cross_entropy(net(images), labels)
            loss.backward()
            optimizer.step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    return train


def replicas_agree(model):
    weights = torch.cat([each.detach().flatten() for each in model.parameters()]).cpu()
    return bool(hvd.allreduce(weights, op=hvd.Max).equal(hvd.allreduce(weights, op=hvd.Min)))


def measure(args):
    """For each way, the median seconds of a step on the slowest rank, and whether its replicas agree."""
    torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
    dist.init_process_group("rondel")
    torch.manual_seed(0)
    first = resnet50(args.width).to(memory_format=torch.channels_last)
    torch.manual_seed(1 + hvd.rank())
    images = torch.randn(args.batch, 3, args.pixels, args.pixels).cuda().to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (args.batch,)).cuda()
    groups = {
        PEER: dist.new_group(backend="nccl"),
        "DDP on rondel": dist.group.WORLD,
        "DistributedOptimizer": None,
    }
    models = {name: copy.deepcopy(first).cuda() for name in groups}
    trainers = {name: trainer(models[name], group, images, labels) for name, group in groups.items()}
    order, times = list(groups), {name: [] for name in groups}
    for _ in range(1 + args.rounds):  # the first warms up
        for name in order:
            times[name].append(max(hvd.allgather_object(trainers[name](args.steps))))
        order.append(order.pop(0))
    found = {name: (statistics.median(times[name][1:]), replicas_agree(models[name])) for name in groups}
    dist.destroy_process_group()
    return found


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"batch": 64, "pixels": 224, "width": 64, "steps": 20, "rounds": 6}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU. Without one, `make test` runs the CUDA tests on a simulated GPU.")
    if placement.launched().launcher == "alone":
        ranks = max(2, torch.cuda.device_count())
        run = [sys.executable, "-m", "rondel", "run", "--no-prefix", "-np", str(ranks)]
        os.execv(sys.executable, [*run, sys.executable, __file__, *argv])
    hvd.init()
    if sharing := hvd.local_size() > torch.cuda.device_count():  # NCCL allows that only between hosts
        os.environ.update(NCCL_HOSTID=str(hvd.rank()), NCCL_SOCKET_IFNAME="lo")
    torch.backends.cudnn.benchmark = True
    found = measure(args)
    ratios = {name: found[PEER][0] / seconds for name, (seconds, _) in found.items()}
    if hvd.rank():
        return 0
    gpus = f"{'sharing' if sharing else 'each on'} an {torch.cuda.get_device_name()}"
    print(f"{hvd.size()} ranks {gpus}, torch {torch.__version__}, {args.batch} images each")
    for name, (seconds, agree) in found.items():
        note = "" if agree else "  its replicas differ, or are not finite"
        print(f"{name:22}{seconds * 1e3:8.2f} ms a step  {ratios[name]:.3f} of DDP's speed{note}", flush=True)
    return int(min(ratios.values()) < TARGET or not all(agree for _, agree in found.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
