"""What the health checks cost when nothing fails.

    rondel run -np 2 python benchmarks/health.py

The same ranks run blocks of work with the checks on and off, in turn. Two series with the checks off show
how large the noise is.
"""

import statistics
import threading
import time

import psutil
import torch

import rondel.torch as hvd
from rondel.runtime import job

BLOCKS = 9
BLOCK_SECONDS = 0.3
IDLE_SECONDS = 20


def switch():
    """An event without which the rank's health thread stands still."""
    activity, on = job.current.health.activity, threading.Event()
    sample = activity.sample
    activity.sample = lambda elapsed: on.wait() and sample(elapsed)
    on.set()
    return on


def microseconds(work, count):
    hvd.barrier()
    started = time.perf_counter()
    for _ in range(count):
        work()
    return (time.perf_counter() - started) / count * 1e6


def compare(name, work, on):
    microseconds(work, 20)
    count = hvd.broadcast_object(int(BLOCK_SECONDS * 1e6 / microseconds(work, 100)))
    series = {"on": [], "off": [], "again": []}
    for _ in range(BLOCKS):
        for mode, times in series.items():
            on.set() if mode == "on" else on.clear()
            times.append(microseconds(work, count))
    on.set()
    with_checks, without, again = map(statistics.median, series.values())
    return f"| {name} | {with_checks:.2f} | {without:.2f} | {again:.2f} | {with_checks / without:.3f} |"


def idle():
    monitor = psutil.Process().parent()  # the launcher's agent
    used, own = sum(monitor.cpu_times()[:2]), time.process_time()
    time.sleep(IDLE_SECONDS)
    share = (sum(monitor.cpu_times()[:2]) - used) / IDLE_SECONDS
    return [
        f"an idle rank: {(time.process_time() - own) / IDLE_SECONDS:.2%} of a core",
        f"the agent and monitor: {share:.2%} of a core, {monitor.memory_info().rss >> 20} MiB",
    ]


def main():
    hvd.init()
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0))
    batch, small, large = torch.randn(64, 256), torch.zeros(1), torch.zeros(1 << 18)

    def step():
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    on = switch()
    lines = ["| µs | checks on | off | off again | on / off |", "|---|---|---|---|---|"]
    lines.append(compare("allreduce, 4 B", lambda: hvd.allreduce_(small), on))
    lines.append(compare("allreduce, 1 MiB", lambda: hvd.allreduce_(large), on))
    lines.append(compare("training step", step, on))
    lines += idle()
    if hvd.rank() == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    main()
