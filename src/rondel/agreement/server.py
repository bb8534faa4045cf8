"""Runs a host's relay, and on rank 0's host the sequencer, on their sockets. One thread does it all."""

import marshal
import select
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from rondel.agreement.relay import Relay, assign
from rondel.agreement.sequencer import Sequencer
from rondel.net import wire

TICK_SECONDS = 0.2
_SEARCH_SHARE = 0.2  # of the sequencer's time, at most, goes to the deadlock search


class Server:
    def __init__(
        self, hosts: list[list[int]], names: Sequence[str], first: int, channels: dict[int, wire.Channel]
    ) -> None:
        """`channels` lead to the ranks of the host that starts with `first`, and to other hosts."""
        hosts = assign(hosts)
        ranks = next(ranks for ranks in hosts if ranks[0] == first)
        self._channels, self._ranks = channels, set(ranks)
        self._peer_of = {channel.fileno(): peer for peer, channel in channels.items()}
        self._unsent: defaultdict[int, list[bytes]] = defaultdict(list)
        self._blocked: dict[int, bytearray] = {}  # for peers that are slow to read; it never waits for one
        self._own: deque[tuple[bool, Any]] = deque()  # between relay and sequencer; True on the way up
        self._sequencer = None if first else Sequencer(hosts, names, self._to_host)
        self._relay = Relay(len(names), ranks, self._to_sequencer, self._send)
        self._next_tick = self._next_search = 0.0
        self._stopped = False
        self._poll = select.epoll()
        for descriptor in self._peer_of:
            self._poll.register(descriptor, select.EPOLLIN)

    def run(self) -> None:
        """Returns once nobody needs this host any more, or soon after `stop`."""
        with self._poll:
            while not (self._stopped or self._finished()):
                searching = self._sequencer and self._sequencer.search_due
                due = min(self._next_tick, self._next_search) if searching else self._next_tick
                self.step(max(0, due - time.monotonic()))
        for channel in self._channels.values():
            channel.close()

    def fileno(self) -> int:
        """Readable when `step` has work."""
        return self._poll.fileno()

    def stop(self) -> None:
        self._stopped = True

    def _finished(self) -> bool:
        """Rank 0 may keep its channel after leaving, and takes its end to mean that it may exit."""
        if not self._sequencer:
            return self._ranks.isdisjoint(self._channels)
        return len(self._channels) < 2 and self._channels.keys() <= self._relay.leaving and not self._blocked

    def step(self, timeout: float) -> None:
        relay, sequencer = self._relay, self._sequencer
        for descriptor, mask in self._poll.poll(timeout):
            peer = self._peer_of[descriptor]
            if mask & select.EPOLLOUT:
                self._write_blocked(peer)
            if mask != select.EPOLLOUT:
                self._read(peer)
        if (now := time.monotonic()) >= self._next_tick:
            self._next_tick = now + TICK_SECONDS
            relay.tick()
        relay.end_batch()
        if sequencer:
            self._pass_own(sequencer)
            if sequencer.search_due and now >= self._next_search:
                sequencer.search()
                self._next_search = now + (time.monotonic() - now) / _SEARCH_SHARE
                self._pass_own(sequencer)
        if self._unsent:
            self._flush()

    def _read(self, peer: int) -> None:
        relay, sequencer = self._relay, self._sequencer
        try:
            messages = self._channels[peer].receive_ready()
        except OSError:
            return self._on_closed(peer)
        for message in messages:
            if peer in self._ranks:
                relay.on_entry(peer, message)
            elif sequencer:
                verb, *arguments = marshal.loads(message)
                sequencer.handlers[verb](peer, *arguments)
            else:
                verb, *arguments = marshal.loads(message)
                relay.handlers[verb](*arguments)

    def _on_closed(self, peer: int) -> None:
        self._poll.unregister((channel := self._channels.pop(peer)).fileno())
        self._blocked.pop(peer, None)
        channel.close()
        if peer in self._ranks:
            self._relay.on_leave(peer, "has died.")
        elif self._sequencer:
            self._sequencer.on_host_lost(peer)
        else:
            self._relay.on_sequencer_lost()

    def _pass_own(self, sequencer: Sequencer) -> None:
        while self._own:
            upward, (verb, *arguments) = self._own.popleft()
            sequencer.handlers[verb](0, *arguments) if upward else self._relay.handlers[verb](*arguments)
            if not self._own:
                self._relay.end_batch()

    def _to_sequencer(self, message: Any) -> None:
        self._own.append((True, message)) if self._sequencer else self._send(0, message)

    def _to_host(self, host: int, message: Any) -> None:
        self._send(host, message) if host else self._own.append((False, message))

    def _send(self, peer: int, message: Any) -> None:
        self._unsent[peer].append(wire.frame(marshal.dumps(message)))

    def _flush(self) -> None:
        for peer, frames in self._unsent.items():
            data = b"".join(frames)
            if peer in self._blocked:
                self._blocked[peer] += data
            elif peer in self._channels and (sent := self._write(peer, data)) < len(data):
                self._blocked[peer] = bytearray(data[sent:])
                self._poll.modify(self._channels[peer].fileno(), select.EPOLLIN | select.EPOLLOUT)
        self._unsent.clear()

    def _write_blocked(self, peer: int) -> None:
        data = self._blocked[peer]
        del data[: self._write(peer, data)]
        if not data:
            del self._blocked[peer]
            self._poll.modify(self._channels[peer].fileno(), select.EPOLLIN)

    def _write(self, peer: int, data: bytes | bytearray) -> int:
        try:
            return self._channels[peer].socket.send(data, wire.AT_ONCE)
        except OSError:  # full; or closed, which reading will show
            return 0
