"""Each verdict, on a real job with that fault. Sleeps stand for work, so that load does not blur them."""

import gc
import io
import os
import re
import subprocess
import time
import tracemalloc

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import horovod.torch as hvd
import rondel.data
import simulated_gpu
from profile_jobs import switched, through
from rondel.profile import clock
from rondel.runtime import job
from rondel.runtime.engine import Engine

ON = {"RONDEL_PROFILE": "1"}
LONG = 0.1


class Samples(Dataset):
    def __init__(self, count, seconds):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.ones(8)


class SlowToSave:
    def __reduce__(self):
        time.sleep(LONG)
        return int, ()


def train(
    door="horovod", load=(0, 0), work=(0, 0), also=None, loader=DataLoader, steps=6, width=8, **options
):
    device, rank = options.pop("device", "cpu"), hvd.rank()
    plain = nn.Linear(8, width, device=device)
    with through(door, plain, torch.optim.SGD(plain.parameters(), 0.01)) as (model, optimizer):
        for step, batch in enumerate(loader(Samples(steps, load[rank]), **options)):
            optimizer.zero_grad()
            time.sleep(work[rank])
            model(batch.to(device)).sum().backward()
            optimizer.step()
            if also:
                also(step)


def report(pool, function=train, variables=ON, **options):
    """Rank 0's table as {rank: {phase: percent}}, and its sentence. No other rank prints."""
    (said, _), *others = pool.run(switched, variables, function, **options)
    assert not any("profile" in text for text, _ in others)
    heading, *rows, sentence = said[said.index("rondel: profile of") :].splitlines()[1:]
    shares = [map(int, re.findall(r"(\d+)%", row)) for row in rows]
    return [dict(zip(heading.split()[2:], each, strict=True)) for each in shares], sentence


def own_loader(samples, **options):
    return rondel.data.Loader(samples, world_size=1, **options)


@pytest.mark.parametrize(("door", "loader"), [("horovod", DataLoader), ("ddp", own_loader)])
def test_a_slow_loader_on_one_rank_is_named(ranks, door, loader):
    table, sentence = report(
        ranks(2), door=door, loader=loader, load=(0, LONG), num_workers=int(door == "horovod")
    )
    assert re.fullmatch(
        r"rank 1 waits for data \d+% of each step, and the others wait for it. Raise num_workers.", sentence
    )
    assert table[1]["data"] > 60 and table[0]["waiting"] > 60 and table[0]["data"] < 20
    assert all(abs(sum(row.values()) - 100) <= 3 for row in table)


@pytest.mark.parametrize(("loader", "workers"), [(DataLoader, 0), (DataLoader, 1), (own_loader, 1)])
def test_equally_slow_loaders_blame_no_rank_though_one_has_a_head_start(ranks, loader, workers):
    def late():
        time.sleep(3 * LONG * (hvd.rank() == 0))
        train(load=(LONG, LONG), loader=loader, num_workers=workers, steps=10 if workers else 3)

    assert report(ranks(2), late)[1].startswith("Every rank has a slow loader")


def test_a_slow_rank_is_told_from_a_slow_loader(ranks):
    table, sentence = report(ranks(2), door="ddp", work=(LONG, 0))
    assert re.match(r"rank 0 computes for 1\d\d ms a step, not .* and the others wait for it\.", sentence)
    assert table[0]["computing"] > 60 and table[1]["waiting"] > 60


@pytest.mark.parametrize("door", ["horovod", "ddp"])
def test_a_healthy_job_blames_nobody(ranks, door):
    assert report(ranks(2), door=door, work=(2 * LONG, 2 * LONG), steps=4)[1].startswith("Nothing is wrong")


def test_ranks_that_are_late_in_turn_are_not_blamed(ranks):
    def also(step):
        time.sleep(LONG * (step % 2 == hvd.rank()))

    assert "not always for the same one" in report(ranks(2), also=also, steps=9)[1]


def test_checkpoints_are_named(ranks):
    def save(_):
        if hvd.rank() == 0:
            torch.save(SlowToSave(), io.BytesIO())

    class SlowState(hvd.elastic.State):
        def save(self):
            time.sleep(LONG)

    def commit(_):
        SlowState(hvd.broadcast_object, hvd.rank).commit()

    assert report(ranks(2), also=save)[1].startswith("rank 0 saves checkpoints")
    assert report(ranks(2), also=commit, steps=3)[1].startswith("Every rank saves checkpoints")


def test_many_tiny_calls_are_counted_and_their_line_is_named(ranks):
    def also(_):
        for _ in range(500):
            hvd.allreduce(torch.ones(1)), hvd.allgather(torch.ones(1))

    sentence, line = report(ranks(2), also=also, steps=3)[1], also.__code__.co_firstlineno + 2
    assert re.match(rf"1,001 tiny calls, most of them at \S+:{line}, take", sentence)


def test_too_many_threads_are_named(ranks):
    def crowded():
        cpus, square = os.sched_getaffinity(0), torch.ones(300, 300)
        os.sched_setaffinity(0, [hvd.broadcast_object(min(cpus))])
        torch.set_num_threads(2)
        try:
            train(also=lambda _: [square @ square for _ in range(20)])
        finally:
            torch.set_num_threads(1)
            for thread in os.listdir("/proc/self/task"):
                os.sched_setaffinity(int(thread), cpus)

    if not os.path.exists("/proc/self/schedstat"):
        pytest.skip("this kernel does not count waits for a core")
    assert re.match(r"4 threads on \S+ share 1 core, and wait for one", report(ranks(2), crowded)[1])


@pytest.mark.parametrize(
    ("hogs", "timer", "words"),
    [
        ((2, 2), time.monotonic, r"The cores of \S+ are busy"),
        ((0, 5), time.thread_time, "Rank 1 has no free"),
    ],
)
def test_other_programs_on_the_cores_are_named(ranks, hogs, timer, words):
    """A rank on a free core sleeps, since the hogs drive the machine's other load onto that core."""

    def work(_):
        if not hogs[hvd.rank()]:
            return time.sleep(LONG / 4)
        end = timer() + (LONG if all(hogs) else LONG / 4)
        while timer() < end:
            pass

    def crowded():
        own, rank = os.sched_getaffinity(0), hvd.rank()
        os.sched_setaffinity(0, [cpus[rank]])
        others = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(hogs[rank])]
        try:
            train(also=work)
        finally:
            os.sched_setaffinity(0, own)
            for other in others:
                other.kill()
                other.wait()

    if len(cpus := sorted(os.sched_getaffinity(0))) < 2 or not os.path.exists("/proc/self/schedstat"):
        pytest.skip("needs two cores, and a kernel that counts waits for one")
    assert re.search(words, report(ranks(2), crowded)[1])


@pytest.mark.parametrize("door", ["horovod", "ddp"])
def test_a_slow_link_is_named_with_its_rates(ranks, door):
    pool, cluster = ranks(2, "hosts"), ranks.__self__._cluster
    with cluster.shaped("node1", rate="80mbit"), cluster.shaped("node2", rate="80mbit"):
        sentence = report(pool, door=door, width=60_000, steps=4)[1]
    sent, rate = re.search(
        r"sends (\S+) MB over \w+ at (\S+) Mbit/s, of a nominal 10 Gbit/s", sentence
    ).groups()
    assert 1.6 < float(sent) < 2.6  # 2.16 MB of gradients, which a slow link packs without loss
    assert 20 < float(rate) < 110 and "rondel doctor" in sentence


@pytest.mark.parametrize("door", ["horovod", "ddp"])
def test_on_a_gpu_it_reads_events_and_adds_no_wait(ranks, door):
    def counting():
        waits = []

        def also(_):
            waits.append(len(simulated_gpu.counts()[1]))
            simulated_gpu.reset()

        train(door, (0, LONG / 2), also=also, steps=10, device="cuda")
        return waits[3:], type(clock.current).__name__

    pool = ranks(2, "nccl")
    if torch.cuda.is_available():
        pytest.skip("only the simulated GPU counts waits")
    plain, (said, profiled) = (pool.run(switched, variables, counting)[0] for variables in ({}, ON))
    assert profiled == (plain[1][0], "GpuClock")
    assert "rank 1 waits for data" in said


def test_of_two_optimizers_the_more_frequent_counts_the_steps(ranks):
    def two():
        rare, frequent = (torch.optim.SGD([torch.zeros(1)]) for _ in range(2))
        for step in range(12):
            frequent.step()
            if step % 3 == 0:
                rare.step()

    assert "profile of 11 steps" in ranks(2).run(switched, ON, two)[0][0]


def test_a_job_without_steps_says_so(ranks):
    assert "it needs two steps" in ranks(2).run(switched, ON, hvd.barrier)[0][0]


def test_a_rank_that_goes_on_for_long_does_not_hold_up_the_report(ranks, tmp_path):
    def linger():
        from rondel.runtime import profiling

        train(steps=3)
        if hvd.rank() == 0:
            before, profiling._GATHER_SECONDS = profiling._GATHER_SECONDS, 0.1
            hvd.shutdown()
            profiling._GATHER_SECONDS = before
            (tmp_path / "reported").touch()
        while not (tmp_path / "reported").exists():
            time.sleep(0.01)

    assert "2 steps, without rank 1, which" in ranks(2).run(switched, ON, linger)[0][0]


def test_off_it_leaves_the_plain_engine_and_no_clock(ranks):
    def look():
        train(steps=2)
        return type(job.current.engine), clock.current

    assert [each[1] for each in ranks(2).run(switched, {}, look)] == [(Engine, None)] * 2


def test_memory_does_not_grow_with_the_steps():
    from rondel.profile.record import Record

    record, sizes = Record(None, False), []
    timer = clock.Clock(int, record.add)
    tracemalloc.start()
    for steps in 1_600, 24_000:  # the history is as full after each
        for _ in range(steps):
            timer.end_step()
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] < sizes[0] + 30_000
    assert record.summary()["steps"] == record.history()[-1][0] == 25_600 and len(record.history()) <= 201
