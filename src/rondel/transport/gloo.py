"""A link on torch's Gloo: TCP between any ranks."""

import contextlib
import functools
import hashlib
import os
from collections import Counter
from collections.abc import Hashable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rondel import settings
from rondel.bootstrap.rendezvous import JobInfo
from rondel.compat import distributed
from rondel.system.processes import in_thread
from rondel.transport.c10d import NEVER, TICK, JobStore, TorchLink
from rondel.transport.interface import Finish, Tick
from rondel.transport.packing import PAIRWISE, join

_DIRECT_BYTES = 512 << 10
_UNUSED_TAG = 1
_INSTANT = timedelta(milliseconds=1)


@contextlib.contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Threads that start within this do not take a core from a running thread when they wake.

    Gloo's socket thread spins while another thread holds a connection. If it has just taken the core from
    that very thread, it does so for a whole time slice, which doubles an allreduce on a rank with one core.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a sandbox may forbid it; the threads are then as torch's own
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


class Gloo(TorchLink):
    workers = 2  # threads, each of which runs one collective

    def __init__(self, info: JobInfo, name: str, members: tuple[int, ...], device: Any, tick: Tick) -> None:
        """Connects in a thread: Gloo's wait to be dialled cannot be ended, though the peer has died."""
        me, limits = members.index(info.rank), (timedelta(seconds=settings.start_timeout()), NEVER)
        outcome: list[Any] = []  # the group or an error; None once nobody waits for it

        def check(_: int | None) -> None:
            if outcome:
                raise ConnectionAbortedError

        def connect() -> None:
            try:
                outcome.append(distributed.gloo_group(store, me, len(members), device, self.workers, *limits))
            except Exception as error:
                outcome.append(error)

        store = JobStore(info.store, f"gloo/{name}/", check)
        thread = in_thread(connect)
        try:
            while thread.is_alive():
                thread.join(TICK.total_seconds())
                if not outcome:
                    tick(None)
        finally:
            outcome.append(None)
            thread.join(2 * TICK.total_seconds())  # it must not be in Python when that ends
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        super().__init__(outcome.pop(0), store, tick)

    def reduce(self, array: Tensor, op: str) -> Finish:
        others, me = self._group.size() - 1, self._group.rank()
        if not 0 < array.nbytes * others <= _DIRECT_BYTES:
            return super().reduce(array, op)
        # Gloo's ring takes two steps for each member. Sending all to all takes one.
        outbox, counts = join([array] * others), [array.numel()] * others
        counts.insert(me, 0)
        inbox = torch.empty_like(outbox)
        wait = self.exchange(outbox, counts, inbox, counts)

        def finish() -> None:
            wait()
            rows = [*inbox.tensor_split(others)] if others > 1 else [inbox]
            rows.insert(me, array)
            PAIRWISE[op](functools.reduce(PAIRWISE[op], rows[:-1]), rows[-1], out=array)

        return finish

    def _await(self, work: Any) -> None:
        while not work.is_completed():
            with contextlib.suppress(RuntimeError):  # a timeout; the last wait raises any other error
                work.wait(TICK)
            if not work.is_completed():
                self._tick(None)
        work.wait()

    def interrupt(self) -> None:
        """Make unfinished calls raise. Any thread may call this."""
        # Gloo's abort() wakes nothing, but a receive that times out closes all connections of the group.
        group = self._group
        for peer in range(group.size() if group and self._unfinished else 0):
            if peer != group.rank():
                with contextlib.suppress(RuntimeError):
                    group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(_INSTANT)

    def _stop(self) -> bool:
        self.interrupt()
        for work in self._unfinished:
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(seconds=2))
        return all(work.is_completed() for work in self._unfinished)


class GlooPair(Gloo):
    """Two members that only send and receive, which Gloo does in the caller's thread and its socket thread.

    Such a wait cannot be resumed after a time limit, so it does not tick, and ends by `interrupt`.
    """

    workers = 0

    def swap(self, outbox: Tensor | None, inbox: Tensor | None) -> Finish:
        """Starts to send one flat array and to receive another. The result may be called repeatedly."""
        group, works = self._group, []
        peer = 1 - group.rank()
        if inbox is not None and inbox.nbytes:
            works.append(group.recv([inbox], peer, 0))
            self._unfinished.append(works[-1])
        if outbox is not None and outbox.nbytes:
            works.append(group.send([outbox], peer, 0))
            self._unfinished.append(works[-1])
        return functools.partial(self._wait, works)

    def _wait(self, works: list[Any]) -> None:
        if not works:
            return
        try:
            self._tick(None)  # a failure that came before the swap has not interrupted it
            while works:
                works[0].wait(NEVER)
                self._unfinished.remove(works.pop(0))
        except BaseException:
            self.close()
            raise

    def _stop(self) -> bool:
        self.interrupt()
        return True  # there is no worker thread to wait for


_Kind = TypeVar("_Kind", bound=Gloo)


class GlooLinks:
    """A rank's links, by the group that owns them. They share one listener and one socket thread."""

    def __init__(self, info: JobInfo, tick: Tick) -> None:
        self._info, self._tick = info, tick
        self._links: dict[tuple[Hashable, tuple[int, ...], str], Any] = {}
        self._opened: Counter[Hashable] = Counter()  # so that a new link never reads an old one's addresses
        self._device: Any = None

    def get(self, kind: type[_Kind], owner: Hashable, members: tuple[int, ...]) -> _Kind:
        """Collective among `members` the first time."""
        if (key := (owner, members, kind.__name__)) not in self._links:
            self._opened[key] += 1
            name = hashlib.sha256(repr((key, self._opened[key])).encode()).hexdigest()
            with _batch_scheduling():
                create = dist.ProcessGroupGloo.create_device
                device = self._device or create(hostname=self._info.address, lazy_init=False)
            self._links[key] = kind(self._info, name, members, device, self._tick)
            self._device = device
        return self._links[key]

    def interrupt(self) -> None:
        for link in self._links.copy().values():
            link.interrupt()

    def close(self, owner: Hashable = None) -> None:
        """The links of one owner, or else all."""
        for key in [key for key in self._links.copy() if owner in (None, key[0])]:
            self._links.pop(key).close()
        if not self._links:
            self._device = None
