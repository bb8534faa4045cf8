"""Finds a cut link between two hosts that both still reach the head, and so miss no heartbeat.

Only while a transfer lasts longer than a heartbeat interval does its host dial the other members' hosts, once
an interval. The kernel answers a dial, so a slow link, a busy rank or a stopped monitor fails none.
"""

import contextlib
import os
import socket
from collections.abc import Callable

from rondel.health.peers import Peers
from rondel.net import wire
from rondel.system.processes import in_thread

CUT = "is cut off from"  # starts the fault's text, by which an elastic launcher knows to leave the host out
_HEAD_SECONDS = 2


class LinkProbe:
    def __init__(self, peers: Peers, hosts: list[list[int]], heartbeat: float) -> None:
        self._peers, self._heartbeat = peers, heartbeat
        self._host_of = {rank: ranks[0] for ranks in hosts for rank in ranks}
        self._ports: dict[int, tuple[str, int]] = {}  # by host. The head has all; others fetch them at need.
        self._awaited: dict[int, set[int]] = {}  # the hosts in each rank's long transfer
        self._silence: dict[int, float] = {}  # seconds since the first of a host's unanswered dials
        self.handlers: dict[str, Callable[..., object]] = {
            "listens": lambda host, address, port: self._ports.update({host: (address, port)}),
            "ports": lambda _: list(self._ports.items()),
            "transfer": self._on_transfer,
        }

    def listen(self, address: str) -> wire.Listener:
        """That the connection opens is all the answer. Nobody knows the secret, so nobody is admitted."""
        listener = wire.Listener(address, os.urandom(32), wire.Channel.close)
        self._peers.send([0], "listens", address, listener.port)
        return listener

    def _on_transfer(self, rank: int, members: list[int]) -> None:
        self._awaited[rank] = {self._host_of[member] for member in members} - {0, self._host_of[rank]}

    def check(self, interval: float) -> None:
        """Call once an interval. Tells the head of hosts that have been out of reach for a heartbeat time."""
        peers = self._peers
        awaited = {host for rank in peers.active() for host in self._awaited.get(rank, ())}
        if not awaited <= self._ports.keys():
            self._ports.update(peers.ask([0], _HEAD_SECONDS, "ports")().get(0, ()))
        silence = {host: self._silence.get(host, -interval) + interval for host in awaited & {*self._ports}}
        self._silence = silence
        for host, seconds in list(silence.items()):
            if seconds > self._heartbeat - 1.5 * interval:  # the transfer was an interval old at first
                peers.send([0], "unreachable", host)
            in_thread(self._dial, host)

    def _dial(self, host: int) -> None:
        address, port = self._ports[host]
        with contextlib.suppress(OSError), socket.create_connection((address, port), self._heartbeat):
            self._silence.pop(host, None)
