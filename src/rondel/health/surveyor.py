"""The part of a watchdog that finds out what each rank is doing, for a stall report or `rondel status`."""

import contextlib
import itertools
import json
import queue
import socket
import threading
from collections.abc import Callable
from typing import Any

from rondel.health import survey
from rondel.health.peers import Peers, in_thread
from rondel.health.process import Process
from rondel.health.survey import RankStatus
from rondel.net import wire

_RANK_SECONDS, _HOST_SECONDS = 2, 7  # to answer a survey
_POLL_SECONDS = 0.1


class Surveyor:
    def __init__(self, peers: Peers, processes: dict[int, Process], names: list[str]) -> None:
        """`names` are those of each rank's host."""
        self._peers, self._processes, self._names = peers, processes, names
        self._numbers = itertools.count()
        self._replies: dict[int, queue.SimpleQueue[Any]] = {}
        self._collecting = threading.Lock()

    def handle(self, peer: int, verb: str, number: int, content: Any) -> None:
        """Take a question, whose content is whether it wants stacks, or a reply. Returns at once."""
        if verb == "survey":
            in_thread(lambda: self._peers.send([peer], "cards", number, [*self._collect(content).items()]))
        elif verb == "status":
            in_thread(lambda: self._peers.send([peer], "answer", number, self.cards(content)))
        elif replies := self._replies.get(number):
            replies.put((peer, content))

    def cards(self, stacks: bool) -> list[RankStatus]:
        """The cards of all ranks."""
        peers, head = self._peers, self._peers.head
        if head is not None and (answers := self._ask([head], "status", stacks, _HOST_SECONDS + 2)()):
            return list(answers[head])
        wait = self._ask([host for host in peers.hosts() if host != head], "survey", stacks, _HOST_SECONDS)
        found = self._collect(stacks)
        for cards in wait().values():
            found.update(cards)
        return [
            found.get(rank) or survey.blank("left" if rank in peers.finished else "unreachable")
            for rank in range(len(self._names))
        ]

    def serve(self, facts: dict[str, Any]) -> None:
        """Answer `rondel status`, for ever."""
        listener = survey.listen()
        while True:
            in_thread(self._answer, listener.accept()[0], facts)

    def _answer(self, sock: socket.socket, facts: dict[str, Any]) -> None:
        with sock, contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if wire.same_user(sock) and (request := (link := wire.Channel(sock)).receive(5)):
                cards = self.cards(bool(json.loads(request)["stacks"]))
                answer = {"version": survey.VERSION, **facts, "hosts": self._names, "cards": cards}
                link.send(json.dumps(answer).encode())

    def _collect(self, stacks: bool) -> dict[int, RankStatus]:
        """The cards of this host's ranks."""
        peers, processes = self._peers, self._processes
        with self._collecting:
            present = [rank for rank in peers.ranks() if rank not in peers.left]
            stopped = [rank for rank in present if rank in processes and processes[rank].stopped()]
            awake = [rank for rank in present if rank not in stopped]
            replies = self._ask(awake, "survey", stacks, _RANK_SECONDS)()
            cards = {rank: survey.blank("left") for rank in peers.here}
            for rank in present:
                if rank in replies:
                    cards.update(replies[rank])
                elif rank in peers.links:
                    cards[rank] = survey.blank("stopped" if rank in stopped else "silent")
                    if stacks and rank in processes:
                        cards[rank]["stack"] = processes[rank].stack()
            return cards

    def _ask(self, asked: list[int], verb: str, stacks: bool, limit: float) -> Callable[[], dict[int, Any]]:
        """Returns the function that waits for the replies."""
        number = next(self._numbers)
        replies = self._replies[number] = queue.SimpleQueue()
        self._peers.send(asked, verb, number, stacks)

        def wait() -> dict[int, Any]:
            found, waited = dict[int, Any](), 0.0
            while waited < limit and any(peer not in found and peer in self._peers.links for peer in asked):
                try:
                    found.update([replies.get(timeout=_POLL_SECONDS)])
                except queue.Empty:
                    waited += _POLL_SECONDS  # not the clock, which goes on while the job is suspended
            del self._replies[number]
            return found

        return wait
