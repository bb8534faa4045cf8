"""Kills a training job at seeded random moments, and checks that it ends with the undisturbed run's weights.

    python benchmarks/soak.py [--kills 100] [--seed 0] [--cold]

Each run takes five kills: of one rank, after which `--max-restarts` starts the job again; of rank 0 while it
writes a checkpoint; or of the launcher, after which the same command is run again. The ranks are forked from
an interpreter that has imported torch, unless `--cold` is given, which takes about ten times as long.
"""

import argparse
import contextlib
import hashlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

RANKS, EPOCHS, STEPS_AN_EPOCH, KILLS_A_RUN = 2, 4, 12, 5
TIMEOUT_SECONDS = 120


def train() -> None:
    """A rank. It draws from every random generator, and its result depends on every part of the state."""
    import numpy as np
    import torch

    import horovod.torch as hvd
    from rondel.data import Loader

    print("pid", os.environ["RANK"], os.getpid())
    hvd.init()
    torch.manual_seed(0)
    nn, count = torch.nn, RANKS * 16 * STEPS_AN_EPOCH
    dataset = torch.utils.data.TensorDataset(torch.randn(count, 512), torch.randint(10, [count]))
    model = nn.Sequential(
        nn.Linear(512, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Dropout(), nn.Linear(512, 10)
    )
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()), model.named_parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
    loader = Loader(dataset, batch_size=16)
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(1 + hvd.rank())

    @hvd.elastic.run
    def fit(state: hvd.elastic.TorchState) -> None:
        while loader.epoch < EPOCHS:
            for inputs, labels in loader:
                optimizer.zero_grad()
                noisy = inputs * random.uniform(0.9, 1.1) + np.random.normal(0, 0.1)
                nn.functional.cross_entropy(model(noisy), labels).backward()
                optimizer.step()
                schedule.step()
                state.commit()
                print("step", hvd.rank())
        print("held", hvd.rank())
        while Path("hold").exists():  # so that no kill comes too late
            time.sleep(0.01)

    fit(hvd.elastic.TorchState(model, optimizer, schedule=schedule, loader=loader))
    tensors = (
        model.parameters() if hvd.rank() else model.state_dict().values()
    )  # each rank has its statistics
    print(
        "weights",
        hvd.rank(),
        hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest(),
    )


class Job:
    """One launcher. `seen` holds the words that its present attempt has printed."""

    def __init__(self, python: list[str], directory: Path) -> None:
        flags = ["-np", str(RANKS), "--checkpoint-dir", "checkpoints", "--max-restarts", str(KILLS_A_RUN)]
        command = [
            sys.executable,
            "-m",
            "rondel",
            "run",
            *flags,
            *python,
            os.path.abspath(__file__),
            "--rank",
        ]
        self.process = subprocess.Popen(
            command,
            cwd=directory,
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.log: list[str] = []
        self.seen: list[list[str]] = []
        self.restarts = 0
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        for line in self.process.stdout or ():
            self.log.append(line)
            if "starting the job again" in line:
                self.seen = []
                self.restarts += 1
            self.seen.append(line.partition("<stdout>:")[2].split())

    def said(self, word: str) -> list[list[str]]:
        return [words[1:] for words in self.seen if words[:1] == [word]]

    def until(self, done) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not done():
            if time.monotonic() > deadline or not (self._reader.is_alive() or done()):
                raise RuntimeError("the job has ended or hangs:\n" + "".join(self.log[-60:]))
            time.sleep(0.001)

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self._reader.join()
        self.process.stdout.close()


def kill(job: Job, directory: Path, rng: random.Random) -> str:
    """Wait for a random moment, kill, and say what was hit."""
    target = rng.choice(["rank", "rank", "writer", "writer", "launcher"])
    steps, delay, rank = rng.choice([0, *range(2, 40, 2)]), rng.random(), rng.randrange(RANKS)
    job.until(lambda: len(job.said("pid")) == RANKS)
    pids, restarts = {int(rank): int(pid) for rank, pid in job.said("pid")}, job.restarts
    job.until(lambda: len(job.said("step")) >= steps or job.said("held"))
    time.sleep(delay * (0.02 if steps else 0.3))
    before = set(directory.glob("checkpoints/*.part"))
    if target == "writer":
        job.until(lambda: set(directory.glob("checkpoints/*.part")) - before or job.said("held"))
    if target == "launcher":
        job.process.kill()
        return "the launcher"
    moment = (
        "after the last step" if job.said("held") else "in training" if job.said("step") else "at start-up"
    )
    os.kill(pids[0 if target == "writer" else rank], signal.SIGKILL)
    time.sleep(0.05)
    torn = (
        (target == "writer" or rank == 0) and job.said("step") and any(directory.glob("checkpoints/*.part"))
    )
    job.until(lambda: job.restarts > restarts)
    return "rank 0 in mid-write" if torn else f"a rank {moment}"


def run(python: list[str], kills: int, rng: random.Random, hits: Counter[str]) -> list[list[str]]:
    """Each rank's final weights."""
    with tempfile.TemporaryDirectory(prefix="rondel-soak-") as name, contextlib.ExitStack() as jobs:
        directory = Path(name)
        (directory / "hold").touch()
        job = jobs.enter_context(Job(python, directory))
        for _ in range(kills):
            hits[hit := kill(job, directory, rng)] += 1
            if hit == "the launcher":
                job = jobs.enter_context(Job(python, directory))
        (directory / "hold").unlink()
        job.until(lambda: len(job.said("weights")) == RANKS)
        status, log = job.process.wait(TIMEOUT_SECONDS), "".join(job.log)
        hits["resumes"] += "resuming from" in log.rpartition("starting the job again")[2]
        if status or "damaged" in log:
            raise RuntimeError(f"the job has failed, or a kill has damaged a checkpoint:\n{log}")
        return sorted(job.said("weights"))


def soak(python: list[str], kills: int, seed: int) -> tuple[int, Counter[str]]:
    """The number of runs that ended with other weights, and what the kills hit."""
    hits, wrong = Counter[str](), 0
    wanted = run(python, 0, random.Random(), hits)
    for number, done in enumerate(range(0, kills, KILLS_A_RUN), seed):
        same = run(python, min(KILLS_A_RUN, kills - done), random.Random(number), hits) == wanted
        wrong += not same
        print(f"run with seed {number}: {'bit-identical' if same else 'DIFFERENT WEIGHTS'}", flush=True)
    return wrong, hits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first run; each run takes the next")
    parser.add_argument("--cold", action="store_true", help="start a new interpreter for every rank")
    options = parser.parse_args()
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/elastic"))
    from warm import interpreter

    with contextlib.nullcontext([sys.executable]) if options.cold else interpreter() as python:
        wrong, hits = soak(python, options.kills, options.seed)
    resumes = hits.pop("resumes", 0)
    print(
        f"{options.kills} kills: " + ", ".join(f"{count} of {what}" for what, count in sorted(hits.items()))
    )
    print(f"{resumes} runs finished from a checkpoint; {wrong} ended with other weights")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(train() if sys.argv[1:] == ["--rank"] else main())
