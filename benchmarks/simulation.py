"""How agreement, reports, start-up and commits grow, with up to 128 simulated hosts of 8 ranks.

The code and the sockets are real: every host has its relay, and talks to the sequencer over TCP. The first
host's monitor and one rank's engine are processes of their own, so that their CPU can be counted. All other
ranks and relays take turns in this process, and move no tensors.
"""

import argparse
import contextlib
import json
import marshal
import multiprocessing
import random
import select
import socket
import statistics
import time
from collections import Counter
from pathlib import Path

import torch

import simulated_start
from rondel.agreement import events, matcher, notes, reports
from rondel.agreement.client import LONG_PATIENCE, MonitorClient
from rondel.agreement.sequencer import Sequencer
from rondel.agreement.server import Server
from rondel.bench.display import figure_text, table
from rondel.net import wire
from rondel.runtime import collectives
from rondel.runtime.engine import Engine
from rondel.runtime.group import Group
from rondel.runtime.reductions import Op

SPREAD_SECONDS = 0.05  # over which the ranks arrive
GROUPS = 128
FORK = multiprocessing.get_context("fork")


def spec(size=1):
    return "allreduce", {"op": "Sum"}, (("float32", "cpu", (size,)),)


def cpu_of(pid):
    return (
        sum(int(each.read_text().split()[0]) for each in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


def hosts_of(counts):
    return [[*range(sum(counts[:at]), sum(counts[: at + 1]))] for at in range(len(counts))]


class Counted(wire.Channel):
    """A relay's end of its connection to the sequencer. The kernel counts the bytes and the messages."""

    def counts(self):
        info = memoryview(self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 232))
        acked, received = info[120:136].cast("Q")
        segments_in, segments_out = info[152:160].cast("I")
        return Counter(bytes=acked + received, messages=segments_in + segments_out)


class Job:
    """`with_engine` makes the last rank a real engine, which allreduces one number for each byte on `go`."""

    def __init__(self, counts, with_engine=False):
        self.size = sum(counts)
        wire.allow_connections(4 * self.size + 1024)
        self.hosts = hosts_of(counts)
        self.names = [f"node{at}" for at, count in enumerate(counts) for _ in range(count)]
        pairs = [socket.socketpair() for _ in range(self.size)]
        with socket.create_server(("127.0.0.1", 0)) as listener:
            links = {
                ranks[0]: (socket.create_connection(listener.getsockname()), listener.accept()[0])
                for ranks in self.hosts[1:]
            }
        self.head = self._fork(
            self._head, {rank: pairs[rank][1] for rank in self.hosts[0]} | {h: e[1] for h, e in links.items()}
        )
        self.go, theirs = FORK.Pipe()
        self.engine = with_engine and self._fork(self._engine, pairs[-1][0], theirs)
        ranks = range(self.size - with_engine)
        self.clients = {rank: MonitorClient(rank, wire.Channel(pairs[rank][0]), int) for rank in ranks}
        self.uplinks = {host: Counted(ends[0]) for host, ends in links.items()}
        self.relays, self.relay_cpu = {}, 0
        for ranks in self.hosts[1:]:
            channels = {rank: wire.Channel(pairs[rank][1]) for rank in ranks} | {0: self.uplinks[ranks[0]]}
            server = Server(self.hosts, self.names, ranks[0], channels)
            self.relays[server.fileno()] = server
        self._rank_of = {client.channel.fileno(): rank for rank, client in self.clients.items()}
        self._poll, self._sockets = select.epoll(), [*pairs, *links.values()]
        for descriptor in (*self.relays, *self._rank_of):
            self._poll.register(descriptor, select.EPOLLIN)

    def _fork(self, target, *arguments):
        (process := FORK.Process(target=target, args=arguments, daemon=True)).start()
        return process

    def _head(self, sockets):
        Server(self.hosts, self.names, 0, {peer: wire.Channel(each) for peer, each in sockets.items()}).run()

    def _engine(self, sock, go):
        rank, tensor = self.size - 1, torch.ones(1)
        engine = Engine(rank, self.names, MonitorClient(rank, wire.Channel(sock), int), print)
        routes = argparse.Namespace(local=False)  # the number rides with the agreement, so none is used
        group, op = Group(engine, routes, tuple(range(self.size)), None), Op("Sum")
        while go.recv_bytes():
            start = time.process_time()
            engine.run(collectives.allreduce(group, "loss", [tensor.fill_(1)], [tensor], op))
            seconds = time.process_time() - start
            assert tensor.item() == self.size
            go.send(seconds)

    def pump(self, timeout):
        """Run the relays that have input. Yields (rank, decision) for the ranks that have any."""
        for descriptor, _ in self._poll.poll(timeout):
            if relay := self.relays.get(descriptor):
                start = time.thread_time()
                relay.step(0)
                self.relay_cpu += time.thread_time() - start
            elif (client := self.clients[rank := self._rank_of[descriptor]]).wait(client.position(), 0):
                yield from ((rank, decision) for decision in client.read())

    def close(self):
        for process in filter(None, (self.head, self.engine)):
            process.kill()
            process.join()
        for pair in self._sockets:
            for each in pair:
                each.close()
        self._poll.close()


def allreduce(job, members, spread, dice):
    """One allreduce of a number. Returns the CPU that it took the rank with an engine."""
    entry = events.encode(events.FOLD, (members, "allreduce", "loss"), spec(), ("sum", [1.0]))
    ranks, start = members or range(job.size), time.monotonic()
    arrivals = sorted([(start + dice.random() * spread, rank) for rank in ranks], reverse=True)
    waiting = job.clients.keys() & ranks
    while waiting:
        while arrivals and arrivals[-1][0] <= time.monotonic():
            rank = arrivals.pop()[1]
            job.clients[rank].append(entry) if rank in job.clients else job.go.send_bytes(b"go")
        for rank, (verb, _, packed) in job.pump(0 if arrivals else 1):
            assert verb == matcher.RUN and notes.unpack(packed, ranks).note == [len(ranks)]
            waiting.remove(rank)
    while job.engine and not job.go.poll(0.001):
        assert not [*job.pump(0)]
    return job.engine and job.go.recv()


def calls(counts, repeats, spread):
    dice = random.Random(0)
    with contextlib.closing(Job(counts, with_engine=True)) as job:

        def totals():
            time.sleep(0.01)
            found = sum((each.counts() for each in job.uplinks.values()), Counter())
            return found + Counter(sequencer=cpu_of(job.head.pid), relay=job.relay_cpu / len(job.relays))

        for _ in range(3):
            allreduce(job, None, spread, dice)
        before = totals()
        rank = statistics.median(allreduce(job, None, spread, dice) for _ in range(repeats))
        return {"rank": rank} | {name: value / repeats for name, value in (totals() - before).items()}


def matching(counts, repeats):
    """The sequencer's own work for one call, with no sockets and no sleep between records."""
    hosts, entry = hosts_of(counts), events.encode_head(events.FOLD, (None, "allreduce", "loss"), spec())
    sent, times = [], []
    sequencer = Sequencer(hosts, [""] * sum(counts), lambda _, message: sent.append(marshal.dumps(message)))
    for ranks in hosts:
        sequencer.handlers["head"](ranks[0], 0, entry)
    for number in range(1, repeats + 1):
        records = {r[0]: marshal.dumps(("record", number, r[0], 0, ("sum", [8.0]), None)) for r in hosts}
        start = time.thread_time()
        for host, record in records.items():
            verb, *arguments = marshal.loads(record)
            sequencer.handlers[verb](host, *arguments)
        times.append(time.thread_time() - start)
    assert len(sent) == repeats * len(hosts)
    return statistics.median(times)


def outside(counts, repeats):
    """The bytes that the last host exchanges with the sequencer for a call among all the others."""
    with contextlib.closing(Job(counts)) as job:
        link = job.uplinks[job.hosts[-1][0]]
        before = link.counts()["bytes"]
        for _ in range(repeats):
            allreduce(job, tuple(range(job.hosts[-1][0])), 0, random.Random(0))
        return (link.counts()["bytes"] - before) / repeats


def report(counts, fault):
    """Seconds from the ranks' calls until every rank has the text of its error, as the engine would make it.

    The ranks form groups that each have one member on several hosts. The last rank of each makes the fault.
    """
    with contextlib.closing(Job(counts)) as job:
        count = min(GROUPS, job.size // 2)
        groups = [tuple(range(first, job.size, count)) for first in range(count)]
        start, texts, details = time.monotonic(), {}, {}
        for rank, client in job.clients.items():
            members, odd = groups[rank % count], rank >= job.size - count
            key = None if odd and fault == "deadlock" else members, "allreduce", None
            client.append(events.encode(events.POST, key, spec(1 + (odd and fault == "mismatch"))))
        patient = True
        while len(texts) < job.size:
            if patient and time.monotonic() > start + LONG_PATIENCE:
                patient = False
                for rank in job.clients.keys() - details.keys():
                    job.clients[rank].append(events.encode(events.WAIT, note=(0, True, "train.py:88")))
            for rank, (verb, _, detail) in job.pump(0.01):
                members = groups[rank % count]
                if verb == matcher.MISMATCH:
                    details[rank] = detail
                    lines = (members, "lines", None), ("lines", {}, ())
                    job.clients[rank].append(events.encode(events.POST, *lines, "train.py:88"))
                elif verb == matcher.RUN:
                    texts[rank] = reports.mismatch(*details[rank], notes.unpack(detail, members), job.names)
                else:
                    texts[rank] = detail
        assert all("train.py:88" in text for text in texts.values())
        return time.monotonic() - start


def measure(counts, args):
    found = calls(counts, args.repeats, args.spread) if "calls" in args.parts else {}
    if "calls" in args.parts:
        found |= {"outside": outside(counts, args.repeats), "matching": matching(counts, args.repeats)}
    if "reports" in args.parts:
        found |= {fault: report(counts, fault) for fault in ("mismatch", "deadlock")}
    if "start" in args.parts and len(set(counts)) == 1:
        for phase, roles in simulated_start.measure(len(counts), counts[0]).items():
            found |= {f"{phase} {role} {name}": n for role, cost in roles.items() for name, n in cost.items()}
    return found


TABLES = {
    "One allreduce of a number": {
        "CPU of a rank, µs": ("rank", 1e6),
        "CPU of a relay, µs": ("relay", 1e6),
        "CPU of the first host's monitor, µs": ("sequencer", 1e6),
        "sequencer without sockets, µs": ("matching", 1e6),
        "messages there": ("messages", 1),
        "bytes there": ("bytes", 1),
        "bytes at a host outside the group": ("outside", 1),
    },
    "Time until every rank has the error, ms": {"mismatch": ("mismatch", 1e3), "deadlock": ("deadlock", 1e3)},
    "Bytes that a rank receives": {
        "init": ("init rank bytes", 1.0),
        "commit": ("commit rank bytes", 1.0),
        "commit, on the rank that writes": ("commit rank 0 bytes", 1.0),
    },
}


def plot(found, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 * len(TABLES), 3.4), layout="constrained")
    for axes, (title, columns) in zip(figure.subplots(1, len(TABLES)), TABLES.items(), strict=True):
        for label, (key, scale) in columns.items():
            if isinstance(scale, float):  # counts of another kind stay in the table
                axes.plot([*found], [each[key] * scale for each in found.values()], marker="o", label=label)
        axes.set(title=title, xlabel="ranks", xscale="log", yscale="log")
        axes.set_xticks([*found], [*map(str, found)], minor=False)
        axes.legend(fontsize=8)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--hosts", type=int, nargs="+", default=[2, 8, 32, 128], help="each with 8 ranks")
    add("--layouts", nargs="+", default=[], help="in place of --hosts: the ranks of each host, as in 8,8,8")
    add("--parts", nargs="+", default=["calls", "reports", "start"], choices=["calls", "reports", "start"])
    add("--spread", type=float, default=SPREAD_SECONDS, help="seconds over which the ranks arrive")
    add("--repeats", type=int, default=40)
    add("--plot", metavar="FILE")
    add("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    layouts = [[*map(int, each.split(","))] for each in args.layouts] or [[8] * each for each in args.hosts]
    found = {sum(counts): measure(counts, args) for counts in layouts}
    for title, columns in TABLES.items():
        if all(key in each for key, _ in columns.values() for each in found.values()):
            rows = [
                [f"{size:,}", *(figure_text(each[key] * scale) for key, scale in columns.values())]
                for size, each in found.items()
            ]
            print(table(title, ["ranks", *columns], rows))
    if args.json:
        args.json.write_text(json.dumps(found))
    if args.plot:
        plot(found, args.plot)


if __name__ == "__main__":
    main()
