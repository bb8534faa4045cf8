"""The part of a monitor that finds out what each rank is doing, for a stall report or `rondel status`."""

import threading
from collections.abc import Callable

from rondel.health.peers import Peers
from rondel.health.rank_status import RankStatus, Stack, blank
from rondel.system.processes import IdleTimer, Process, in_thread

_RANK_SECONDS, _HOST_SECONDS = 2, 7  # to reply


class StatusCollector:
    def __init__(
        self, peers: Peers, size: int, processes: dict[int, Process], read_stack: Callable[[int], Stack]
    ) -> None:
        self._peers, self._size, self._processes, self._read_stack = peers, size, processes, read_stack
        self._idle, self._lock = IdleTimer(count_writes=True), threading.Lock()
        self.handlers: dict[str, Callable[..., object]] = {
            "active": lambda _: self._idle.reset(),
            "status": lambda *request: in_thread(
                self._reply, lambda s: [*self._of_host(s).items()], *request
            ),
            "job status": lambda *request: in_thread(self._reply, self.of_job, *request),
        }

    def _reply(self, collect: Callable[[bool], object], peer: int, number: int, stacks: bool) -> None:
        self._peers.send([peer], "reply", number, collect(stacks))

    def of_job(self, stacks: bool) -> list[RankStatus]:
        peers, head = self._peers, self._peers.head
        if head is not None and (replies := peers.ask([head], "job status", stacks, _HOST_SECONDS + 2)()):
            return list(replies[head])
        wait = peers.ask([host for host in peers.hosts() if host != head], "status", stacks, _HOST_SECONDS)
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
            found |= (replies := peers.ask(awake, "status", stacks, _RANK_SECONDS)())
            for rank in active:
                if rank not in replies and rank in peers.links:
                    found[rank] = blank("stopped" if rank in stopped else "silent")
                    if stacks and rank in processes:
                        found[rank]["stack"] = self._read_stack(rank)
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
