"""Imports torch once, and forks from that a server of elastic/warm.py onto each host of the test cluster.

Arguments: the server's program, its address, and the id of a process on each host.
"""

import ctypes
import gc
import os
import sys
from pathlib import Path

gc.disable()  # collections take a third of the time that torch needs to load

import torch._dynamo  # noqa: E402 (the first optimizer would import it)
import torch.distributed.run  # noqa: E402, F401

import horovod.torch  # noqa: E402, F401


def enter(pid):
    for kind in ("net", "uts", "ipc", "pid", "mnt"):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    if os.fork():  # only a child is among the host's processes
        os.wait()
        os._exit(0)


gc.freeze()
gc.enable()
program, address, *hosts = sys.argv[1:]
for host in hosts:
    if not os.fork():
        enter(host)
        sys.argv = [program, address]
        # Not runpy, whose frames would crowd the script's own out of a stall report.
        exec(compile(Path(program).read_text(), program, "exec"), {"__name__": "__main__"})
        break
else:
    for _ in hosts:
        os.wait()
    os._exit(0)
