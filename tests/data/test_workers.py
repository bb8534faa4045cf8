import gc
import multiprocessing
import os
import signal
import subprocess
import time
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import get_worker_info

from rondel.data import Loader


class Calling:
    def __init__(self, function, length=8):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def pids(loader):
    return set(torch.cat(list(loader)).tolist())


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_persistent_workers_start_once_and_end_with_their_loader():
    loader = Loader(Calling(lambda _: os.getpid()), 2, num_workers=2, persistent_workers=True)
    first = pids(loader)
    assert len(first) == 2 and os.getpid() not in first and pids(loader) == first
    loader.close()
    second = pids(loader)
    assert not any(map(running, first)) and all(map(running, second))
    del loader
    assert not any(map(running, second))


def test_other_workers_end_with_their_loop_and_read_nothing_beyond_it(tmp_path):
    with open(tmp_path / "log", "wb", buffering=0) as log:  # they share its offset, as it is only written
        loader = Loader(Calling(lambda _: log.write(b"x") and os.getpid()), 2, num_workers=2)
        assert not any(map(running, pids(loader))) and log.tell() == 8
        assert not running(next(iter(loader))[0].item())


def test_persistent_workers_read_the_next_epoch_before_it_is_asked_for():
    reads = multiprocessing.Value("i")

    def count(items):
        with reads.get_lock():
            reads.value += 1
        return time.monotonic()

    loader = Loader(range(16), 2, num_workers=2, collate_fn=count, persistent_workers=True)
    list(loader)
    eventually(lambda: reads.value == 8 + 4)
    loader.set_epoch(1)
    assert time.monotonic() > next(iter(loader))


def test_a_workers_seed_is_new_for_each_epoch_and_rank():
    dataset = Calling(lambda _: get_worker_info().seed)
    ranks = [Loader(dataset, 2, num_workers=2, rank=rank, world_size=2) for rank in range(2)]
    assert len({seed for loader in ranks * 2 for seed in pids(loader)}) == 8


def test_batches_that_are_kept_stay_as_they_were():
    loader = Loader(Calling(lambda i: torch.full((20000 + 9000 * i,), i), 30), shuffle=False, num_workers=2)
    kept = [batch[0, ::2] for batch in loader]
    list(loader)
    assert [each.unique().tolist() for each in kept] == [[i] for i in range(30)]


def test_any_batch_arrives_unchanged():
    def make(_):
        large = torch.arange(96000.0).view(2, 3, 160, 100)
        tensors = [large.to(memory_format=torch.channels_last), large[:, 1, ::2], large.bfloat16(), large > 9]
        tensors += [
            torch.tensor(2),
            torch.ones(0, 3).int(),
            torch.eye(2).to_sparse(),
            torch.tensor([1j]).conj(),
        ]
        return [*tensors, torch.ones(1).expand(5), torch.ones(2, 2)[:1, 0], large.numpy().T]

    (got,) = Loader([0], collate_fn=make, num_workers=1)
    torch.testing.assert_close(got, make(0))
    assert got[0].is_contiguous(memory_format=torch.channels_last) and got[-1].flags.writeable


def test_an_error_keeps_its_type_and_place_and_comes_at_its_batch():
    class Local(Exception):
        pass

    def fail(index):
        if index == 3:
            raise Local("cannot be pickled")
        return 1 // (index - 2)

    loader = Loader(Calling(fail), shuffle=False, num_workers=2)
    with pytest.raises(ZeroDivisionError) as caught:
        list(loader)
    assert "1 // (index - 2)" in str(caught.value.__cause__) and loader.state_dict()["position"] == 2
    loader.load_state_dict(loader.state_dict() | {"position": 3})
    with pytest.raises(RuntimeError, match="Local: cannot be pickled"):
        list(loader)


@pytest.mark.parametrize(
    ("die", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL.*out of memory"),
        (lambda: os._exit(3), "exited with status 3"),
    ],
)
def test_a_dead_worker_is_an_error_and_leaves_no_other_behind(die, message):
    gc.collect()
    before = set(multiprocessing.active_children())
    loader = Loader(Calling(lambda index: die() if index == 5 else index), num_workers=2)
    with pytest.raises(RuntimeError, match=f"loader worker .*{message}"):
        list(loader)
    assert set(multiprocessing.active_children()) <= before


def test_a_stuck_worker_is_named_and_can_end_the_wait(monkeypatch, capsys):
    monkeypatch.setenv("HOROVOD_STALL_CHECK_TIME_SECONDS", "0.1")
    monkeypatch.setenv("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", "0.6")
    with pytest.raises(TimeoutError, match="has sent no batch"):
        list(Loader(Calling(lambda _: time.sleep(600)), num_workers=1))
    assert "still waiting" in capsys.readouterr().err


def test_workers_outlast_the_signals_that_ask_a_job_to_save():
    loader = Loader(Calling(lambda _: os.getpid(), 20), num_workers=1, persistent_workers=True)
    (worker,) = pids(loader)
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
        os.kill(worker, number)
    assert pids(loader) == {worker}


class Listing:
    """As docs/data-loader.md advises."""

    def __init__(self, paths):
        self.paths = np.array([os.fsencode(path) for path in paths])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return os.fsdecode(self.paths[index])


def test_a_million_paths_in_an_array_are_not_copied_into_the_workers():
    def private(worker):
        return sum(each.private_dirty for each in psutil.Process(worker).memory_maps())

    paths = [f"/data/é/{number:040}.jpg" for number in range(10**6)]
    loader = Loader(
        torch.utils.data.Subset(Listing(paths), range(10**6)),
        500,
        num_workers=2,
        collate_fn=lambda items: (os.getpid(), items),
    )
    batches, order = iter(loader), iter(Loader(range(10**6), 500))
    before = {worker: private(worker) for worker, _ in islice(batches, 4)}
    names = [items for _, items in islice(batches, 40)]
    # Touching 10,000 strings of a list would copy over 30 MB of pages.
    assert max(private(worker) - size for worker, size in before.items()) < 15e6
    assert names == [[paths[index] for index in indices.tolist()] for indices in islice(order, 4, 44)]


def test_a_worker_has_the_datasets_own_objects():
    def untouched(_):
        return type(paths) is list and paths[0] is paths[0]

    paths = [f"/data/{number}.jpg" for number in range(2000)]
    assert next(iter(Loader(paths, collate_fn=untouched, num_workers=1)))


def test_batches_do_not_depend_on_the_default_device():
    with torch.device("meta"):
        (batch,) = Loader([0], collate_fn=lambda _: torch.ones(0, 3, device="cpu"), num_workers=1)
    assert batch.is_cpu


SPAWNED = """
import os, sys, numpy as np, torch, torch.distributed as dist
from rondel.data import Loader

class Mapped:
    def __init__(self): self.rows = np.load("rows.npy", mmap_mode="r")
    def __len__(self): return len(self.rows)
    def __getitem__(self, index): return int(self.rows[index]), os.getpid()
    def __getstate__(self): raise AssertionError("the dataset was pickled")

def main(rank):
    loader = Loader(Mapped(), 4, num_workers=2)
    dist.init_process_group("gloo", init_method="file://" + os.path.abspath("store"), rank=rank, world_size=2)
    batches = torch.cat([torch.stack(batch) for _ in range(2) for batch in loader], 1)
    np.save(f"{rank}.npy", batches)
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
"""


def test_spawned_ranks_find_their_rank_and_send_their_workers_no_dataset(python, write, tmp_path):
    write.npy("rows.npy", np.arange(30))
    subprocess.run([*python, write.file("s.py", SPAWNED.encode())], cwd=tmp_path, check=True, timeout=200)
    rows, workers = np.hstack([np.load(tmp_path / f"{rank}.npy") for rank in range(2)])
    assert np.bincount(rows).tolist() == [2] * 30 and len(set(workers)) == 8
    assert not any(map(running, set(workers.tolist())))


def test_workers_end_when_their_rank_is_killed_even_in_mid_sample():
    def rank():
        list(Loader(Calling(lambda _: (sender.send(os.getpid()), time.sleep(600))), num_workers=2))

    receiver, sender = multiprocessing.Pipe()
    (process := multiprocessing.get_context("fork").Process(target=rank)).start()
    workers = receiver.recv(), receiver.recv()
    process.kill(), process.join()
    eventually(lambda: not any(map(running, workers)))


SMALL_SHM = """
import ctypes, subprocess, sys, torch, rondel.data
mount = "mount --make-rprivate / && mount -t tmpfs -o size=1m small /dev/shm"
if ctypes.CDLL(None).unshare(0x20000) or subprocess.call(mount, shell=True):  # CLONE_NEWNS
    sys.exit(77)
loader = rondel.data.Loader([torch.ones(500_000)] * 2, 2, num_workers=1)
print([int(batch.count_nonzero()) for batch in loader])
"""


def test_batches_larger_than_dev_shm_arrive(python, write):
    script = write.file("s.py", SMALL_SHM.encode())
    done = subprocess.run([*python, script], capture_output=True, text=True, timeout=200)
    if done.returncode == 77:
        pytest.skip("this user may not mount a private /dev/shm")
    assert done.stdout == "[1000000]\n", done.stderr


def test_a_timeout_ends_the_wait_as_under_dataloader():
    with pytest.raises(RuntimeError, match="timed out"):
        list(Loader(Calling(lambda _: time.sleep(600)), num_workers=1, timeout=0.1))


def test_worker_init_fn_runs_once_in_each_worker_which_knows_who_it_is():
    def start(number):
        info = get_worker_info()
        info.dataset.starts = [*getattr(info.dataset, "starts", []), (number, info.num_workers)]

    dataset = Calling(lambda _: (get_worker_info().id, *dataset.starts))
    loader = Loader(dataset, num_workers=2, worker_init_fn=start, collate_fn=lambda items: items[0])
    assert {*loader, *loader} == {(0, (0, 2)), (1, (1, 2))}
    with pytest.raises(ZeroDivisionError):
        list(Loader(range(4), num_workers=1, worker_init_fn=lambda number: 1 / number))


def test_prefetch_factor_says_how_far_each_worker_reads_ahead():
    reads = multiprocessing.Value("i")

    def count(_):
        with reads.get_lock():
            reads.value += 1

    next(batches := iter(Loader(range(99), num_workers=2, prefetch_factor=5, collate_fn=count)))
    eventually(lambda: reads.value == 1 + 2 * 5)
    batches.close()


@pytest.mark.parametrize("mode", ["rb", "r+b"])
def test_each_worker_has_its_own_offset_in_a_file_that_was_open_before(write, mode):
    """Both workers seek before either reads."""

    def read(index):
        file.seek(index)
        if index < 2:
            both.wait(60)
        return file.read(1)[0]

    both = multiprocessing.Barrier(2)
    with open(write.file("bytes", bytes(range(8))), mode, buffering=0) as file:
        file.seek(5)
        loader = Loader(Calling(read), shuffle=False, num_workers=2)
        assert torch.cat(list(loader)).tolist() == list(range(8)) and file.tell() == 5


def test_an_npz_that_was_opened_before_the_fork_is_read_right(tmp_path):
    np.savez(tmp_path / "a.npz", *(np.full(5000, number) for number in range(60)))
    with np.load(tmp_path / "a.npz") as archive:
        loader = Loader(Calling(lambda index: archive[f"arr_{index}"], 60), shuffle=False, num_workers=2)
        assert [batch.unique().item() for batch in loader] == list(range(60))
