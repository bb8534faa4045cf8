"""How much memory a rank needs to commit and to resume an FSDP2 state, as the ranks double.

    python benchmarks/sharded_memory.py [--ranks 1 2 4 8]

Each figure is the most by which any rank's peak resident memory has exceeded what it held before it made the
state. The commits follow each other at once, so the writer is behind, and both copies are in use.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

LAYERS, WIDTH = 32, 1024


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def rank() -> None:
    import ctypes

    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    import rondel.elastic.shards

    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: freed tensors go back to the system
    dist.init_process_group("rondel")
    model = torch.nn.Sequential(*[fully_shard(torch.nn.Linear(WIDTH, WIDTH)) for _ in range(LAYERS)])
    optimizer = torch.optim.Adam(model.parameters())
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    optimizer.zero_grad()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")

    @rondel.elastic.run
    def train(state: rondel.elastic.TorchState) -> None:
        for _ in range(0 if state.step else 3):
            state.step += 1
            state.commit()

    train(rondel.elastic.TorchState(model, optimizer, step=0))
    dist.all_reduce(most := torch.tensor(megabytes("VmHWM") - before), dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(most.item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4, 8])
    sizes = parser.parse_args().ranks
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/elastic"))
    from warm import interpreter

    print("ranks  shard MB  commit MB  resume MB")
    with interpreter() as python:
        for size in sizes:
            with tempfile.TemporaryDirectory(prefix="rondel-memory-") as directory:
                run = [sys.executable, "-m", "rondel", "run", "-np", str(size), "--checkpoint-dir", directory]
                command = [*run, *python, os.path.abspath(__file__), "--rank"]
                outputs = [subprocess.check_output(command, text=True) for _ in range(2)]
            commit, resume = (float(output.rpartition(":")[2]) for output in outputs)
            shard = 12 * LAYERS * WIDTH * (WIDTH + 1) / size / 1e6  # with the two moments of Adam
            print(f"{size:5} {shard:9.0f} {commit:10.0f} {resume:10.0f}")


if __name__ == "__main__":
    rank() if sys.argv[1:] == ["--rank"] else main()
