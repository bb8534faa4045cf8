"""Kills ranks of elastic DDP and FSDP2 jobs at seeded moments, and checks the weights that they end with.

    python benchmarks/soak_elastic.py [--kills 100] [--seed 0] [--only ddp]

Each job of three ranks takes 25 kills. Jobs with an even seed go on only at that size, and must end with the
same bits. The others go on with two as well, and may differ by rounding. A victim sets a timer as it begins a
step, a commit or a reset, and the kernel ends it without running any more of its code.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

KILLS_A_JOB, STEPS_A_KILL, BATCH, ROUNDING = 25, 4, 12, 1e-9
LONGEST_DELAY = {"step": 0.01, "commit": 0.002, "reset": 0.2}  # seconds


class Victim:
    """Takes the plan's next kill if that is this rank's. Its file then follows what the rank is doing."""

    def __init__(self) -> None:
        self.plan, self.file = json.loads(Path("plan").read_text()), None

    def done(self) -> int:
        return len(os.listdir("kills"))

    def begin(self, phase: str, step: float, rank: int, size: int) -> None:
        if not self.file and (number := self.done()) < len(self.plan):
            wanted, victim, delay = self.plan[number]
            late = step - (number + 1) * STEPS_A_KILL
            if rank == victim % size and (late > 1 or (phase == wanted and (late >= 0 or phase == "reset"))):
                self.file = os.open(f"kills/{number}", os.O_WRONLY | os.O_CREAT)
                os.pwrite(self.file, phase.ljust(8).encode(), 0)
                signal.setitimer(signal.ITIMER_REAL, 1e-6 + delay * LONGEST_DELAY[phase])
        if self.file:
            os.pwrite(self.file, phase.ljust(8).encode(), 0)


def train(kind: str) -> None:
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    import rondel

    dist.init_process_group("rondel")
    torch.manual_seed(0)
    nn, victim = torch.nn, Victim()
    model = nn.Sequential(nn.Linear(8, 100), nn.Tanh(), nn.Linear(100, 100), nn.Tanh(), nn.Linear(100, 1))
    model = model.double()
    model = (
        fully_shard(model)
        if kind == "fsdp"
        else nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)
    )
    optimizer = torch.optim.Adam(model.parameters(), fused=True)  # DTensor is slow to plan each new operation
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

    def begin(phase: str, step: float) -> None:
        victim.begin(phase, step, dist.get_rank(), dist.get_world_size())

    def steps(state: rondel.elastic.TorchState) -> None:
        rank, size = dist.get_rank(), dist.get_world_size()
        while state.step < (KILLS_A_JOB + 1) * STEPS_A_KILL:
            begin("step", state.step)
            inputs = torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(state.step)).double()
            share = inputs[rank::size]
            (model(share) - share[:, :2].prod(1, keepdim=True)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            state.samples += len(share)
            state.sizes[size] += 1
            state.step += 1
            begin("commit", state.step)
            state.commit()
        while True:  # until every kill has come
            begin("commit", float("inf"))
            state.commit()
            dist.all_reduce(left := torch.tensor(len(victim.plan) - victim.done() + bool(victim.file)))
            if not left:
                return
            time.sleep(0.01)

    @rondel.elastic.run
    def fit(state: rondel.elastic.TorchState) -> None:
        try:
            steps(state)
        except RuntimeError:
            begin("reset", state.step)
            raise

    samples = rondel.elastic.PerRank(0, resize=lambda counts: sum(counts) * (dist.get_rank() == 0))
    state = rondel.elastic.TorchState(
        model, optimizer, schedule=schedule, step=0, samples=samples, sizes=Counter()
    )
    try:
        if victim.done():  # the job is resuming, or this worker is about to join it
            begin("reset", 0)
        fit(state)
    finally:
        if victim.file:
            time.sleep(60)


def run(python: list[str], kind: str, kills: int, seed: int, hits: Counter[str]) -> dict:
    """The last checkpoint's values."""
    import rondel.elastic

    dice = random.Random(seed)
    plan = [[dice.choice(list(LONGEST_DELAY)), dice.randrange(6), dice.random()] for _ in range(kills)]
    flags = ["--min-np", "3", "--max-np", "3", "--host-discovery-script", "echo localhost:99"]
    if seed % 2:
        flags = ["--min-np", "2", "--blacklist-cooldown-range", "2", "2"]
    with tempfile.TemporaryDirectory(prefix="rondel-soak-") as name:
        Path(name, "kills").mkdir()
        Path(name, "plan").write_text(json.dumps(plan))
        flags += ["-np", "3", "--checkpoint-dir", "saved", "--max-restarts", str(kills)]
        command = [sys.executable, "-m", "rondel", "run", *flags, *python, __file__, "--rank", kind]
        result = subprocess.run(
            command, cwd=name, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600
        )
        if result.returncode or "damaged" in result.stderr or "Traceback" in result.stderr:
            raise RuntimeError(f"the job with seed {seed} has failed:\n{result.stderr}")
        if (came := result.stderr.count("was killed by SIGALRM.\nIts slot")) != kills:
            print(f"{kills - came} victims of seed {seed} were ended by the launcher first")
        hits.update(f"in a {path.read_text().strip()}" for path in Path(name, "kills").iterdir())
        return rondel.elastic.load(Path(name, "saved"))


def soak(python: list[str], kind: str, kills: int, seed: int) -> int:
    """The number of jobs that ended with other weights."""
    hits, wrong = Counter[str](), 0
    wanted = run(python, kind, 0, 0, hits)
    for number, done in enumerate(range(0, kills, KILLS_A_JOB), seed):
        got = run(python, kind, min(KILLS_A_JOB, kills - done), number, hits)
        off = max((got["model"][key] - each).abs().max().item() for key, each in wanted["model"].items())
        right = off <= ROUNDING * (number % 2) and sum(got["samples"]) == BATCH * wanted["step"]
        wrong += not right
        sizes = ", ".join(f"{count} steps on {size} ranks" for size, count in sorted(got["sizes"].items()))
        print(f"{kind}, seed {number}: {sizes}; off by {off:.1g}{'' if right else ', WRONG'}")
        places = ", ".join(f"{count} {where}" for where, count in sorted(hits.items()))
        print(f"{kind}: {hits.total()} kills so far, {places}", flush=True)
    return wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100, help="of each kind of job")
    parser.add_argument("--seed", type=int, default=0, help="of the first job; each takes the next")
    parser.add_argument("--only", choices=["ddp", "fsdp"])
    options = parser.parse_args()
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/elastic"))
    from warm import interpreter

    with interpreter() as python:
        kinds = [options.only] if options.only else ["ddp", "fsdp"]
        return int(any([soak(python, kind, options.kills, options.seed) for kind in kinds]))


if __name__ == "__main__":
    sys.exit(train(sys.argv[2]) if sys.argv[1:2] == ["--rank"] else main())
