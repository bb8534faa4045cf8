"""The time from a rank's kill to the next finished step of a DDP job, beside a restart by torchrun.

    python benchmarks/recovery.py [--rounds 3]

rondel goes from three ranks to two. torchrun is at its best: it starts only two again, looks at them every
10 ms, and they load a checkpoint from the page cache. Both train the same model, with Adam.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KILLED_AT = 5


def rank(backend: str) -> None:
    import torch
    import torch.distributed as dist

    import rondel

    if backend == "gloo":  # torchrun's store outlives a restart, and Gloo would read the old addresses
        attempt, place = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
        dist.init_process_group(backend, f"file://{Path.cwd()}/store{attempt}", rank=place, world_size=2)
    else:
        dist.init_process_group(backend)
    layers = torch.nn.Sequential(*[torch.nn.Linear(256, 256) for _ in range(4)])
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.Adam(model.parameters())

    def step(number: int) -> None:
        if number == KILLED_AT and dist.get_rank() == 1 and not Path("killed").exists():
            Path("killed").write_text(repr(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        model(torch.randn(32, 256)).square().mean().backward()
        optimizer.step()
        if number == KILLED_AT and dist.get_rank() == 0:
            Path("stepped").write_text(repr(time.monotonic()))

    @rondel.elastic.run
    def train(state: rondel.elastic.TorchState) -> None:
        while state.step <= KILLED_AT:
            step(state.step)
            state.step += 1
            state.commit()

    if backend == "rondel":
        train(rondel.elastic.TorchState(model, optimizer, step=0))
    elif Path("saved").exists():
        for target, saved in zip((model, optimizer), torch.load("saved"), strict=True):
            target.load_state_dict(saved)
        step(KILLED_AT)
    else:
        for number in range(KILLED_AT + 1):
            if number == KILLED_AT:
                if dist.get_rank() == 0:
                    torch.save([model.state_dict(), optimizer.state_dict()], "saved")
                dist.barrier()
            step(number)
    dist.barrier()
    os._exit(0)


LAUNCHERS = {
    "rondel": ["rondel", "run", "-np", "3", "--min-np", "2", sys.executable],
    "gloo": ["torch.distributed.run", "--standalone", "--nproc-per-node=2", "--max-restarts=1"],
}
LAUNCHERS["gloo"].append("--monitor-interval=0.01")


def measure(backend: str) -> float:
    with tempfile.TemporaryDirectory(prefix="rondel-recovery-") as directory:
        command = [sys.executable, "-m", *LAUNCHERS[backend], os.path.abspath(__file__), "--rank", backend]
        env = {**os.environ, "OMP_NUM_THREADS": "1"}
        result = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True, timeout=300)
        if result.returncode:
            sys.exit(result.stderr)
        killed, stepped = (float(Path(directory, name).read_text()) for name in ("killed", "stepped"))
        return stepped - killed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    rounds = [(measure("rondel"), measure("gloo")) for _ in range(parser.parse_args().rounds)]
    ours, theirs = zip(*rounds, strict=True)
    for name, times in ("rondel", ours), ("torchrun", theirs):
        print(f"{name:9} {statistics.median(times):6.3f} s ({min(times):.3f} to {max(times):.3f})")
    print(f"torchrun takes {statistics.median(theirs) / statistics.median(ours):.1f} times as long")


if __name__ == "__main__":
    rank(sys.argv[2]) if sys.argv[1:2] == ["--rank"] else main()
