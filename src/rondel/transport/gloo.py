"""A link on torch's Gloo: TCP between any ranks."""

import contextlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rondel import settings
from rondel.rendezvous import Meeting
from rondel.transport.c10d import NEVER, TICK, JobStore, TorchLink
from rondel.transport.interface import Tick


class Gloo(TorchLink):
    def __init__(self, meeting: Meeting, members: tuple[int, ...], tick: Tick) -> None:
        store = JobStore(meeting.store, f"gloo/{hash(members)}/", tick)
        engine: Any = dist.ProcessGroupGloo
        options = engine._Options()
        options._devices = [engine.create_device(hostname=meeting.address)]
        options._timeout = timedelta(seconds=settings.start_timeout())
        options._threads = 2
        group = engine(store, members.index(meeting.rank), len(members), options)
        group._set_default_timeout(NEVER)
        super().__init__(group, store, tick)

    def _await(self, work: Any) -> None:
        while not work.is_completed():
            with contextlib.suppress(RuntimeError):  # a timeout; the last wait raises any other error
                work.wait(TICK)
            if not work.is_completed():
                self._tick(None)
        work.wait()

    def _stop(self) -> bool:
        # Gloo's abort() wakes nothing, but a receive that times out closes all connections of the group.
        for peer in range(self._group.size() if self._unfinished else 0):
            if peer != self._group.rank():
                with contextlib.suppress(RuntimeError):
                    self._group.recv([torch.empty(1)], peer, 0).wait(timedelta(milliseconds=1))
        for work in self._unfinished:
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(seconds=2))
        return all(work.is_completed() for work in self._unfinished)
