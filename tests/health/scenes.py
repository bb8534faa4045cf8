"""A rank's script: scenes.py DOOR SCENE[+SCENE] CULPRIT. It runs in the job's folder, and logs to "output".

A line that a report must name ends in a comment, by which the tests find its number.
"""

import contextlib
import ctypes
import gc
import json
import os
import re
import runpy
import select
import signal
import sys
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import horovod.torch as hvd
import rondel.backend.start
from rondel.runtime import job


class Horovod:
    start, stop, rank = staticmethod(hvd.init), staticmethod(hvd.shutdown), staticmethod(hvd.rank)

    def total(self, tensor):
        return hvd.allreduce(tensor, op=hvd.Sum)  # horovod blocking

    def post(self, tensor):
        handle = hvd.allreduce_async_(tensor, op=hvd.Sum)  # horovod posted
        return lambda: hvd.poll(handle), lambda: hvd.synchronize(handle)

    def other_call(self):
        hvd.broadcast(torch.ones(1), 0)  # horovod other

    def prepare(self, model, optimizer):
        return model, hvd.DistributedOptimizer(optimizer)


class Backend:
    stop, rank = staticmethod(dist.destroy_process_group), staticmethod(dist.get_rank)

    def start(self):
        dist.init_process_group("rondel")
        self.second = dist.new_group()

    def total(self, tensor):
        dist.all_reduce(tensor)  # backend blocking
        return tensor

    def post(self, tensor):
        work = dist.all_reduce(tensor, async_op=True)  # backend posted
        return work.is_completed, work.wait

    def other_call(self):
        dist.broadcast(torch.ones(1), 0, group=self.second)  # backend other

    def prepare(self, model, optimizer):
        return torch.nn.parallel.DistributedDataParallel(model), optimizer


def tell(text):
    os.write(1, f"{text}\n".encode())


def until(pattern, times=1):
    while len(re.findall(pattern, Path("output").read_text())) < times:
        time.sleep(0.05)  # dawdles


def check_sum():
    assert door.total(torch.tensor([rank + 1.0])).item() == size * (size + 1) / 2


def fatal(act):
    """One rank fails, one is busy in its own code, and the others wait in a collective."""

    def scene():
        if rank == culprit:
            time.sleep(0.3)
            act()
        if rank == max(set(range(size)) - {culprit}):
            time.sleep(600)
        check_sum()

    return scene


def stalled(act):
    def scene():
        if rank == culprit:
            act()
        check_sum()

    return scene


def _raise():
    raise ValueError("bad batch")


def _raise_beside_a_thread():
    threading.Thread(target=time.sleep, args=(600,)).start()
    _raise()


def _stop():
    os.kill(os.getpid(), signal.SIGSTOP)  # stops


def _hold_the_gil():
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)  # holds the GIL


def _exit_inside_a_call():
    """The others are moving data by then."""

    def move(_):
        if rank == culprit:
            time.sleep(0.3)
            os._exit(0)
        group.transport(ones.device).broadcast([ones], culprit)

    group, ones = job.current.group(), torch.ones(1)
    group.engine.run(group.call("broadcast", None, move))


def raises_and_cleans_up():
    try:
        fatal(_raise)()
    finally:
        door.stop()


def slow():
    """The culprit is late for each kind of wait, until it has read that wait's warning.

    On a busy machine the calls in between may get warnings too.
    """

    def late(stage):
        line = (door.total if stage == "blocking" else door.post).__code__.co_firstlineno + 1
        check_sum()
        if rank == culprit:
            tell(f"stage {stage}")
            until(f"(?s)stage {stage}.*scenes.py:{line}  for rank {rank}.*in until.*goes on waiting")

    late("blocking")
    check_sum()
    for stage in ("asynchronous", "polled"):
        late(stage)
        done, wait = door.post(ones := torch.ones(3))
        while stage == "polled" and not done():
            time.sleep(0.01)
        wait()
        assert ones.tolist() == [size] * 3

    def move(_):
        if rank == culprit:
            tell("stage moving")
            until("(?s)stage moving.*broadcast.*goes on waiting")
        group.transport(ones.device).broadcast([ones], culprit)

    group, ones = job.current.group(), torch.tensor([rank])
    group.engine.run(group.call("broadcast", None, move))
    assert ones.item() == culprit
    check_sum()


def deadlock():
    try:
        door.other_call() if rank == culprit else check_sum()
    except rondel.DeadlockError as error:
        tell(json.dumps({"caught": str(error)}))
    check_sum()


def mismatch():
    try:
        door.total(torch.ones(1 + (rank == culprit)))
    except rondel.MismatchError as error:
        tell(json.dumps({"caught": str(error)}))
    check_sum()


def deliver(count):
    """From rank 1 to rank 2."""
    sent = torch.arange(count, dtype=torch.int32)
    if rank == 1:
        dist.send(sent, 2)
    elif rank == 2:
        dist.recv(got := torch.full_like(sent, -1), 1)
        assert got.equal(sent)
        tell(f"delivered {count}")


def outlived(act, counts=(1, 1 << 20)):
    """Rank 0 does `act` and finishes. Rank 2 waits for rank 1 all the while."""

    def scene():
        if rank == 0:
            return act()
        time.sleep(4 * (rank == 1))
        for count in counts:
            deliver(count)

    return scene


def dies_after_rank_0():
    if rank:
        until("rank 0 finished")
        os.kill(os.getpid(), signal.SIGKILL) if rank == culprit else time.sleep(600)


def starts_again():
    """Rank 0 is in the next `init` while it still serves the others' last job."""
    hvd.add_process_set([1, 2])
    time.sleep(rank)
    door.stop()
    door.start()
    check_sum()


def outlives_a_cut():
    """Ranks 1 and 2 share a host, and go on after rank 0's has finished and has been cut off."""
    pair, others = dist.new_group([1, 2]), dist.new_group([1, 2, 3])
    if rank == 0:
        return door.stop()
    until("link is down")
    try:
        dist.barrier(others)
    except rondel.PeerError as error:
        tell(json.dumps({"caught": str(error)}))
    if rank != 3:
        time.sleep(2 * (rank == 1))
        dist.all_reduce(ones := torch.ones(1), group=pair)
        assert ones.item() == 2


def transfers():
    """One transfer for each time that the test asks."""
    deliver(1000)
    for turn in ("slow", "cut"):
        until(f"link is {turn}")
        deliver(1 << 20)
    check_sum()


def gathers():
    tell("looping")
    hvd.init()
    while True:
        hvd.allgather(torch.ones(1000))
        time.sleep(0.05)


def groups():
    """Ranks 1 and 2 share the second host, and rank 3 has the third. The test sets the pace."""
    hvd.init()
    near, far = hvd.add_process_set([1, 2]), hvd.add_process_set([1, 3])

    def work(stage, members, count):
        if members.included():
            until(f"begin {stage}")
            for _ in range(count):  # the name would fill any queue that kept the calls
                total = hvd.allreduce(torch.ones(1), op=hvd.Sum, name="x" * 8000, process_set=members)
                assert total.item() == 2
            assert hvd.allreduce(torch.ones(1000), op=hvd.Sum, process_set=members).sum() == 2000
            tell(f"end {stage}")

    work("warming", far, 10)
    if rank == 0:  # PyDLL keeps the GIL
        until("end warming", 2)
        ctypes.PyDLL(None).system(b"echo GIL held; until grep -q 'end stopped' output; do sleep 0.05; done")
    work("near", near, 1000)
    work("far", far, 1000)
    work("stopped", near, 10)
    check_sum()


def times_out():
    """Ranks 0 and 1 make the call. The culprit has the short timeout, and the other does not even wait."""
    group = dist.new_group(timeout=timedelta(seconds=2 if rank == culprit else 600))
    work = dist.all_reduce(torch.ones(1), group=group, async_op=True) if rank < 2 else None
    work.wait() if rank == culprit else time.sleep(600)


def leaves_by_os_exit():
    if rank == culprit:
        tell(f"rank {rank} finished")
        os._exit(0)
    if rank == 1:  # so that the first host outlasts the second
        until(r"rank \d ended", size - 1)
    time.sleep(3 if rank > 1 else 0.5)


def sleeps():
    time.sleep(600)  # sleeps


def busy(work):
    """Every rank sleeps, except that the culprit does `work`. That outlasts the shutdown time."""

    def scene():
        while not Path("done").exists():
            work() if rank == culprit else time.sleep(0.3)
            if rank == culprit and time.monotonic() > begun + 5:
                Path("done").touch()
        check_sum()
        Path("done").unlink(missing_ok=True)

    return scene


def paces():
    for _ in range(12):
        time.sleep(0.4)
        check_sum()


def survives():
    if rank == culprit:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        check_sum()
    except rondel.PeerError as error:
        tell(json.dumps({"caught": str(error)}))
        door.stop()
    time.sleep(4)


def outlasts():
    if rank == culprit:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(4)


def loops():
    """Until the test says "enough". The culprit is the slowest."""
    tell("looping")
    while not door.total(torch.tensor(["enough" in Path("output").read_text()], dtype=torch.int64)):
        time.sleep(0.1 if rank == culprit else 0.001)


def trains():
    plain = torch.nn.Linear(2, 1)
    model, optimizer = door.prepare(plain, torch.optim.SGD(plain.parameters(), 0.01))
    for step in range(25):
        if rank == culprit:
            time.sleep(0.1)
            if step == 24:
                tell("paused")
                until("enough")
        model(torch.ones(2)).sum().backward()  # trains
        optimizer.step()


SCENES = {
    "raises": fatal(_raise),
    "raises beside a thread": fatal(_raise_beside_a_thread),
    "exits with 0": fatal(sys.exit),
    "exits with 3": fatal(lambda: sys.exit(3)),
    "calls os._exit(0)": _exit_inside_a_call,
    "is killed": fatal(lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "is stopped": stalled(_stop),
    "is stuck": stalled(lambda: until("never")),
    "holds the GIL": stalled(_hold_the_gil),
    "all hold the GIL": _hold_the_gil,
    "computes": busy(lambda: (sum(range(10**6)), time.sleep(0.03))),
    "prints": busy(lambda: (tell("."), time.sleep(0.3))),
    "all call os._exit(0)": lambda: (time.sleep(4 * (rank == culprit)), os._exit(0)),
    "rank 0 destroys its group": outlived(lambda: door.stop()),
    "rank 0 exits": outlived(lambda: None),
    "rank 0 calls os._exit(0)": outlived(lambda: os._exit(0), [1]),
    "crashes": fatal(lambda: ctypes.string_at(0)),
    **{
        scene.__name__.replace("_", " "): scene
        for scene in (
            raises_and_cleans_up,
            slow,
            deadlock,
            mismatch,
            dies_after_rank_0,
            starts_again,
            outlives_a_cut,
            transfers,
            gathers,
            groups,
            times_out,
            leaves_by_os_exit,
            sleeps,
            paces,
            survives,
            outlasts,
            loops,
            trains,
        )
    },
}


def _enter_pid_namespace():
    """The monitor then cannot learn this rank's exit status, as on most kernels before Linux 6.15."""
    assert ctypes.CDLL(None).unshare(0x20000000) == 0
    if pid := os.fork():
        os._exit(abs(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))


def _nursery():
    """Forks a rank for each line of input, since importing torch is slow. Returns only in those ranks."""
    haste = runpy.run_path(str(Path(__file__).parents[1] / "elastic/warm.py"))["Haste"]()
    torch.optim.SGD([torch.ones(1)]).step()  # which imports as much again
    gc.freeze()
    tell("ready")
    children = {}
    with open(0, "rb", buffering=0, closefd=False) as orders:
        while True:
            if select.select([orders], [], [], 0.02)[0]:
                folder, env, arguments = json.loads(orders.readline() or os._exit(0))
                if not (pid := os.fork()):
                    os.setsid()
                    os.chdir(folder)
                    os.environ.update(env)
                    for stream in (1, 2):
                        os.dup2(os.open("output", os.O_WRONLY | os.O_APPEND), stream)
                    sys.argv[1:] = arguments
                    if env.get("HIDDEN") == env["RANK"]:
                        _enter_pid_namespace()
                    # The monitor must learn this status, which shows only after Python's clearing up.
                    return contextlib.nullcontext() if "exits with 3" in arguments else haste
                children[pid] = Path(folder, "output"), env["RANK"]
            while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                path, number = children.pop(ended[0])
                with path.open("a") as output:
                    output.write(f"\nrank {number} ended: {os.waitstatus_to_exitcode(ended[1])}\n")


if __name__ == "__main__":
    haste = contextlib.nullcontext()
    if sys.argv[1] == "nursery":
        haste = _nursery()
    # In one write, since the ranks share their output.
    sys.excepthook = lambda *error: os.write(2, "".join(traceback.format_exception(*error)).encode())
    door, culprit = {"horovod": Horovod, "backend": Backend}[sys.argv[1]](), int(sys.argv[3])
    with haste:
        door.start()
        rank, size = door.rank(), job.current.size
        check_sum()
        tell(f"rank {rank} has begun")
        check_sum()
        begun = time.monotonic()
        for name in sys.argv[2].split("+"):
            SCENES[name]()
        tell(f"rank {rank} finished")
