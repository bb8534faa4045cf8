"""The part of a monitor that finds out what each rank is doing, for a stall report or `rondel status`."""

import threading
from collections.abc import Callable

from rondel.compat import stack_dump
from rondel.health.peers import Peers
from rondel.health.rank_status import RankStatus, blank
from rondel.system.processes import IdleTimer, Process

_RANK_SECONDS, _HOST_SECONDS, _HEAD_SECONDS = 2, 7, 9  # to reply; each may have to wait for the one before


class StatusCollector:
    def __init__(
        self, peers: Peers, size: int, processes: dict[int, Process], dumps: dict[int, list[int]]
    ) -> None:
        """`dumps` has each rank's arguments for `stack_dump.read`."""
        self._peers, self._size, self._processes, self._dumps = peers, size, processes, dumps
        self._idle, self._lock = IdleTimer(count_writes=True), threading.Lock()
        self.handlers: dict[str, Callable[..., object]] = {
            "active": lambda _: self._idle.reset(),
            "status": self._collect,
        }

    def of_job(self, stacks: bool) -> list[RankStatus]:
        found = dict(self._collect(None, stacks))
        return [found.get(rank) or blank("unreachable") for rank in range(self._size)]

    def _collect(self, asker: int | None, stacks: bool) -> list[tuple[int, RankStatus]]:
        """Of this host's ranks, and of those on other hosts that are not reached through `asker`."""
        peers = self._peers
        seconds = _HOST_SECONDS if peers.head is None else _HEAD_SECONDS
        wait = peers.ask([host for host in peers.hosts() if host != asker], seconds, "status", stacks)
        found = dict.fromkeys(peers.finished | peers.local, blank("left")) | self._of_host(stacks)
        for statuses in wait().values():
            found.update(statuses)
        return list(found.items())

    def _of_host(self, stacks: bool) -> dict[int, RankStatus]:
        peers, processes = self._peers, self._processes
        with self._lock:
            active = peers.active()
            stopped = [rank for rank in active if rank in processes and processes[rank].stopped()]
            awake = [rank for rank in active if rank not in stopped]
            found = peers.ask(awake, _RANK_SECONDS, "status", stacks)()
            for rank in active:
                if rank not in found and rank in peers.links:
                    found[rank] = blank("stopped" if rank in stopped else "silent")
                    if stacks and rank in processes:
                        found[rank]["stack"] = stack_dump.read(*self._dumps[rank])
                        self._idle.skip()  # the rank has just written its stack
            return found

    def activity(self, elapsed: float) -> str:
        """Returns "idle" if no rank of this host has computed, printed or been in a call since the last time;
        "absent" if each has left or is stopped, as in a suspended job; and otherwise "busy"."""
        with self._lock:
            active = self._peers.active()
            if not self._processes.keys() >= set(active):  # in another PID namespace
                return "busy"
            if all(self._processes[rank].stopped() for rank in active):
                self._idle.reset()
                return "absent"
            self._idle.sample([self._processes[rank].pid for rank in active], elapsed)
            return "idle" if self._idle.seconds else "busy"
