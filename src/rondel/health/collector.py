"""The part of a monitor that finds out what each rank is doing, for a stall report or `rondel status`."""

import threading
from collections.abc import Callable

from rondel.compat import stack_dump
from rondel.health.peers import Peers
from rondel.health.rank_status import RankStatus, blank
from rondel.system.processes import IdleTimer, Process

_RANK_SECONDS, _HOST_SECONDS = 2, 7  # to reply


class StatusCollector:
    def __init__(
        self, peers: Peers, size: int, processes: dict[int, Process], dumps: dict[int, list[int]]
    ) -> None:
        """`dumps` has each rank's arguments for `stack_dump.read`."""
        self._peers, self._size, self._processes, self._dumps = peers, size, processes, dumps
        self._idle, self._lock = IdleTimer(count_writes=True), threading.Lock()
        self.handlers: dict[str, Callable[..., object]] = {
            "active": lambda _: self._idle.reset(),
            "status": lambda _, stacks: [*self._of_host(stacks).items()],
            "job status": lambda _, stacks: self.of_job(stacks),
        }

    def of_job(self, stacks: bool) -> list[RankStatus]:
        peers, head = self._peers, self._peers.head
        if head is not None and (replies := peers.ask([head], _HOST_SECONDS + 2, "job status", stacks)()):
            return list(replies[head])
        wait = peers.ask([host for host in peers.hosts() if host != head], _HOST_SECONDS, "status", stacks)
        found = self._of_host(stacks)
        for statuses in wait().values():
            found.update(statuses)
        return [
            found.get(rank) or blank("left" if rank in peers.finished else "unreachable")
            for rank in range(self._size)
        ]

    def _of_host(self, stacks: bool) -> dict[int, RankStatus]:
        peers, processes = self._peers, self._processes
        with self._lock:
            active = peers.active()
            stopped = [rank for rank in active if rank in processes and processes[rank].stopped()]
            awake = [rank for rank in active if rank not in stopped]
            found = {rank: blank("left") for rank in peers.local}
            found |= (replies := peers.ask(awake, _RANK_SECONDS, "status", stacks)())
            for rank in active:
                if rank not in replies and rank in peers.links:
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
