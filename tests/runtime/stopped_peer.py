"""`stopped_peer.py FOLDER`: in each of CASES rank 1 gets SIGSTOP, and rank 0 writes down what rondel says.

Jobs of two ranks work through the cases side by side, since a case spends its time waiting for a report.
"""

import contextlib
import gc
import io
import itertools
import json
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import warnings
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import horovod.torch as hvd
from rondel import PeerError
from rondel.cli import status
from rondel.runtime import engine, job
from runtime import recipes

CASES = [
    (*collective, repetition, moment)
    for collective in recipes.COLLECTIVES
    for repetition, moment in itertools.product(("first", "repeated"), ("before", "middle"))
]
JOBS = 12
DEADLINE = 40


def poll(found, over=lambda: False):
    deadline = time.monotonic() + DEADLINE
    while not (result := found()) and not over() and time.monotonic() < deadline:
        time.sleep(0.02)
    return result


def own_status():
    with contextlib.redirect_stdout(io.StringIO()) as text:
        status.main(["--json"])
    (ranks,) = (
        each["ranks"] for each in json.loads(text.getvalue())["jobs"] if each["command"] == sys.argv[0]
    )
    return ranks


def observe(door, peer, seen, returned):
    """Runs beside rank 0's call, and ends that: by the group's timeout, or by continuing the peer."""
    start = log.stat().st_size

    def reported():
        """On a busy machine, a report on the last case may come this late."""
        text = log.read_bytes()[start:].decode().rpartition("goes on waiting")[0]
        if text and (call := (ranks := own_status())[0].get("call")) and f" {call['line']} " in text:
            return text, ranks

    if found := poll(reported, returned.is_set):
        seen["report"], seen["status"] = found
        seen["fast path"] = bool((call := job.current.engine.current) and not call.line)
        if door == "backend":
            dist.group.WORLD.set_timeout(timedelta(seconds=0.1))
            returned.wait(DEADLINE)
    peer.resume()


def run_case(number, rank, pipe):
    door, name, repetition, moment = CASES[number]
    x = torch.full([150_000 + 2 * number], rank + 1.0)  # a size of its own, too large for one round
    # In the middle of a call, rank 1 has agreed to it and has moved no data. Until then it must stay patient.
    engine.PATIENCE = engine._P2P_PATIENCE = 60 if moment == "middle" else 0.003
    for _ in range(2 * (repetition == "repeated")):
        recipes.make(door, name, rank, x)
    if rank:
        pipe.send(os.getpid())
        pipe.recv()
        # A report continues this process for a moment to get its stack. The lock keeps the progress thread
        # from finishing the call meanwhile.
        with contextlib.suppress(PeerError), job.current.engine._running:
            recipes.make(door, name, rank, x)
        return
    peer, core, seen, returned = psutil.Process(pipe.recv()), job.current.engine, {}, threading.Event()
    core._advance()  # so that the next entry of the log is the peer's call
    if moment == "middle":
        position = core.log.position()
        pipe.send("go")
        assert poll(lambda: core.log.wait(position, 0, False))
    peer.suspend()
    poll(lambda: all(psutil.Process(thread.id).status() == "stopped" for thread in peer.threads()))
    if moment == "before":
        pipe.send("go")
    (observer := threading.Thread(target=observe, args=(door, peer, seen, returned))).start()
    try:
        recipes.make(door, name, rank, x)
    except PeerError as error:
        seen["error"] = str(error)
    returned.set()
    observer.join()
    (folder / f"{number}.json").write_text(json.dumps(seen))


def run_rank(index, rank, port, pipe):
    global log
    log, sys.argv = folder / f"{index}.log", [f"{folder}/{index}"]
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(HOROVOD_STALL_CHECK_TIME_SECONDS="0.5", HOROVOD_ELASTIC="1", RONDEL_TRANSPORT="shm")
    for number in range(index, len(CASES), JOBS):
        hvd.init()
        if backend := CASES[number][0] == "backend":
            dist.init_process_group("rondel", store=dist.HashStore(), rank=rank, world_size=2)
        run_case(number, rank, pipe)
        if backend:  # a timeout ends the job
            pipe.send("done")
            pipe.recv()
            dist.destroy_process_group()
            hvd.shutdown()
    hvd.shutdown()


if __name__ == "__main__":
    folder, fork, ranks = Path(sys.argv[1]), multiprocessing.get_context("fork"), []
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.optim.SGD([torch.ones(1)])  # its imports, once
    gc.freeze()
    with contextlib.ExitStack() as stack:
        ports = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(JOBS)
        ]
    for index, port in enumerate(ports):
        ranks += [
            fork.Process(target=run_rank, args=(index, r, port, end)) for r, end in enumerate(fork.Pipe())
        ]
    for process in ranks:
        process.start()
    signal.signal(signal.SIGTERM, lambda *_: [process.kill() for process in ranks])
    for process in ranks:
        process.join()
