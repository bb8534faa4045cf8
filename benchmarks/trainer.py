"""A step of Hugging Face's Trainer on two CPU ranks: on Gloo, adopted, and with the backend "rondel" named.

It needs the extra `frameworks`. One job for each way stays up, and they take turns, so that all see the same
machine. The ceiling is two ranks that never communicate.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Client, Listener

WAYS = {"Gloo": "gloo", "adopted": "rondel", "named": "rondel", "ceiling": None}  # with what must run it
TURNS, STEPS = 14, 4  # the first step of a turn is not counted
# Whether glibc returns freed tensors to the kernel depends on a process's past. Have all jobs keep them.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


def train(way, folder, link):
    import torch
    import torch.distributed as dist
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

    class Turns(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step % STEPS == 1:
                self.start = time.perf_counter()
            elif state.global_step % STEPS == 0:
                link.send((time.perf_counter() - self.start) / (STEPS - 1))
                link.recv()

    if way == "named":
        dist.init_process_group("rondel")
    torch.manual_seed(0)
    sizes = {"vocab_size": 8192, "n_positions": 64, "n_embd": 128, "n_layer": 2, "n_head": 4}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(8192, (2048, 64))]
    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=2, max_steps=(TURNS + 1) * STEPS, **quiet
    )
    Trainer(model, arguments, train_dataset=samples, callbacks=[Turns()]).train()
    assert (dist.group.WORLD.name() if arguments.world_size == 2 else None) == WAYS[way]
    link.send(sum(parameter.double().sum().item() for parameter in model.parameters()))


def start(way, folder, stack):
    """Returns a link to each rank."""
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    env |= {"RONDEL_ADOPT": str(int(way == "adopted")), "ACCELERATE_USE_CPU": str(way != "ceiling")}
    listener = stack.enter_context(Listener(f"{folder}/{way}.socket"))
    command = [sys.executable, "-m", "rondel", "run", "-np", "2", __file__, way, folder]
    stack.enter_context(subprocess.Popen(command, env=env | KEEP_MEMORY, stdout=sys.stderr))
    return [stack.enter_context(listener.accept()) for _ in range(2)]


def turn(links):
    for link in links:
        link.send(None)
    return [link.recv() for link in links]


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        jobs = {way: start(way, folder, stack) for way in WAYS}
        for links in jobs.values():
            [link.recv() for link in links]
        rounds = [{way: max(turn(links)) for way, links in jobs.items()} for _ in range(TURNS)]
        weights = {way: turn(links) for way, links in jobs.items()}
    assert weights["Gloo"] == weights["adopted"] == weights["named"], weights
    for way in WAYS:
        line = f"{way:8} {statistics.median(each[way] for each in rounds) * 1e3:6.1f} ms a step"
        for peer in "Gloo", "named":
            low, middle, high = statistics.quantiles([each[way] / each[peer] for each in rounds])
            line += f"   {middle:.2f} of {peer}'s ({low:.2f} to {high:.2f})"
        print(line)


if __name__ == "__main__":
    if sys.argv[1:]:
        way, folder = sys.argv[1:]
        train(way, folder, Client(f"{folder}/{way}.socket"))
    else:
        main()
