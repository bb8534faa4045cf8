"""CUDA calls that go to NCCL at once, so that neither the GPU nor a late rank holds up the CPU.

They have a communicator of their own, since agreed calls are enqueued in another order and by any thread.
A call may be announced alongside. If the ranks then disagree, NCCL has been given calls that do not fit,
so unlike other mismatches this one ends the job's communication.
"""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rondel.agreement.notes import Notes
from rondel.errors import HorovodInternalError
from rondel.runtime import layouts
from rondel.runtime.call import Call
from rondel.runtime.engine import Engine
from rondel.runtime.group import Group
from rondel.runtime.lines import user_line
from rondel.runtime.reductions import Op
from rondel.text.messages import say_once
from rondel.transport import nccl

_ABORT_SECONDS = 1.0  # in which torch's watchdog reports the calls that had finished
_SUMS = {Op("Sum"): dist.ReduceOp.SUM, Op("Average"): dist.ReduceOp.AVG}


class Direct:
    def __init__(self, group: Group, communicator: nccl.Communicator) -> None:
        self._group, self._engine, self.communicator = group, group.engine, communicator

    def allreduce(self, tensor: Tensor, op: Op, name: str | None = None, check: bool = False) -> dist.Work:
        """A sum or an average, in place. Waiting for the result holds back only the current stream."""
        call = self._group.call("allreduce", name, options=op.options(), tensors=(layouts.describe(tensor),))
        return self.start(call, lambda group: group.allreduce([tensor], _SUMS[op]), check)

    def start(self, call: Call, enqueue: Callable[[Any], dist.Work], check: bool = True) -> dist.Work:
        """`enqueue` is given torch's group. `call` describes what it does, and is not performed."""
        engine = self._engine
        engine.check_gpu()
        call.line = user_line()
        if check:
            engine.announce(call)
        record = engine.launched.begin(call)
        try:
            work = enqueue(self.communicator.group)
        except BaseException as error:
            engine.abandon(error)
        engine.launched.add(record, work)
        return engine.watch(call, work)


def connect(group: Group, device: torch.device, options: Any = None) -> Direct | None:
    """A blocking collective, the first time. None if the members' calls have to be agreed beforehand.

    `options` are those of a ProcessGroupNCCL.
    """
    routes, engine = group.routes, group.engine

    def perform(notes: Notes) -> None:
        if len(notes) < group.size:  # a rank has joined, and may be back next time
            return
        found = None
        if routes.nccl_suits(group.members, notes):
            timeout = engine.timeouts.get(call.key[1])
            found = routes.nccl.open(group.owner, group.members, device, timeout, options)
        routes.direct[group.owner] = found

    if group.owner not in routes.direct and not routes.checked:
        device = torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
        engine.run(call := group.call("first CUDA call", None, perform, note=nccl.identity(device)))
    communicator = routes.direct.get(group.owner)
    return Direct(group, communicator) if communicator else None


def ends_well(engine: Engine, space: str | None = None, checks_only: bool = False) -> bool:
    """Wait for a group's calls, or all, before it closes. No later call can raise an error, so tell it."""
    if engine.has_raised():
        return False
    try:
        engine.await_checks(space)
        if not checks_only:
            engine.launched.wait(engine.check_gpu, space)
        engine.tick()
    except HorovodInternalError as error:
        engine.fail_alone(error)
        say_once(f"rank {engine.rank} has failed calls on its GPU. {type(error).__name__}: {error}")
        return False
    return True


def abort(group: Group, space: str) -> None:
    """Cutting a call short may hand garbage to the other ranks, so that fails the job."""
    engine, deadline = group.engine, time.monotonic() + _ABORT_SECONDS

    def check() -> None:
        if time.monotonic() > deadline:
            engine.fail(engine.rank, "has aborted a process group that had unfinished calls on the GPU.")
        engine.check_gpu()

    if group.routes.direct.pop(group.owner, None):
        with contextlib.suppress(HorovodInternalError):
            engine.launched.wait(check, space)
        group.routes.nccl.close(flush=False, key=group.owner)
