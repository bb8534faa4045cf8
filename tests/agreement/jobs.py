"""The two ways of agreeing, run without processes. Messages are delivered in an order that a seed decides."""

import marshal
from collections import defaultdict, deque

from rondel.agreement import events
from rondel.agreement.relay import Relay
from rondel.agreement.replay import Replay
from rondel.agreement.sequencer import Sequencer


class OneHost:
    """Each rank replays the same log."""

    def __init__(self, hosts, dice):
        self.size = size = sum(map(len, hosts))
        self._replays = [Replay(rank, ["node0"] * size, None) for rank in range(size)]
        self.told = [[] for _ in range(size)]

    def send(self, rank, *entry, **note):
        for told, replay in zip(self.told, self._replays, strict=True):
            told += replay.feed(rank, events.encode(*entry, **note))

    def step(self):
        return False

    def settle(self):
        return self.told


class Monitors:
    """A relay for each host and a sequencer, with a queue for each direction of each connection."""

    def __init__(self, hosts, dice):
        self.size, self._dice = sum(map(len, hosts)), dice
        self._host_of = {rank: ranks[0] for ranks in hosts for rank in ranks}
        self._queues, self.told = defaultdict(deque), [[] for _ in range(self.size)]
        self.traffic = defaultdict(list)  # the messages between each host and the sequencer
        names = [f"node{self._host_of[rank]}" for rank in range(self.size)]
        self.sequencer = Sequencer(hosts, names, lambda host, message: self._put("down", host, message))
        self.relays = {
            ranks[0]: Relay(
                self.size,
                ranks,
                lambda message, host=ranks[0]: self._put("up", host, message),
                lambda rank, message: self.told[rank].append(marshal.loads(marshal.dumps(message))),
            )
            for ranks in hosts
        }

    def _put(self, way, host, message):
        if host in self.relays:
            self._queues[way, host].append(data := marshal.dumps(message))
            self.traffic[host].append(data)

    def lose(self, host):
        """End a host other than the first, with the messages on their way. Returns its ranks."""
        ranks = [rank for rank, first in self._host_of.items() if first == host]
        for source in [source for source in self._queues if source[1] in ranks]:
            del self._queues[source]
        del self.relays[host]
        self.sequencer.on_host_lost(host)
        return ranks

    def send(self, rank, *entry, **note):
        self._queues["entry", rank].append(events.encode(*entry, **note))

    def step(self):
        """Deliver one message, if there is any."""
        dice = self._dice
        if dice.random() < 0.03:
            dice.choice([*self.relays.values()]).tick()
        if self.sequencer.search_due and dice.random() < 0.5:
            self.sequencer.search()
        if not self._queues:
            return False
        way, peer = source = dice.choice([*self._queues])
        message = self._queues[source].popleft()
        if not self._queues[source]:
            del self._queues[source]
        relay = self.relays[self._host_of[peer]]
        if way == "entry":
            relay.on_entry(peer, message)
        elif way == "up":
            verb, *arguments = marshal.loads(message)
            self.sequencer.handlers[verb](peer, *arguments)
        else:
            verb, *arguments = marshal.loads(message)
            relay.handlers[verb](*arguments)
        relay.end_batch()
        return True

    def settle(self):
        """Deliver everything, and let all timers fire. Returns what each rank has been told."""
        for _ in range(4):
            while self.step():
                pass
            self.sequencer.search()
            for relay in self.relays.values():
                relay.tick()
        return self.told
