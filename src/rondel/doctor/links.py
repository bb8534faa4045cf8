"""Measures TCP between hosts on the interface that the job would use. One rank a host takes part."""

import contextlib
import statistics
import time
from typing import Any

from rondel.bootstrap.rendezvous import JobInfo
from rondel.net import wire
from rondel.system import network

_ROUNDS = 7  # all pairs of up to 8 hosts; with more, each host is paired with 6 or 7 others
_PINGS = 50
_WARM_SECONDS, _TIMED_SECONDS, _SILENT_SECONDS = 0.05, 0.25, 10
_BLOCK = 1 << 20
ONE_STREAM_MBITS = 10_000  # what a single TCP stream can be expected to fill


def schedule(count: int) -> list[dict[int, int]]:
    """Each turn maps receivers to senders, with no host in two pairs: a round-robin tournament."""
    order = list(range(count + count % 2))
    turns = []
    for _ in range(min(len(order) - 1, _ROUNDS)):
        facing = zip(order[: len(order) // 2], reversed(order), strict=False)
        pairs = [pair for pair in facing if max(pair) < count]
        turns += [dict(pairs), {second: first for first, second in pairs}]
        order.insert(1, order.pop())
    return turns


def measure(info: JobInfo) -> list[dict[str, Any]]:
    """Collective over the first rank of each host. The links on which this host received."""
    leaders = info.leaders
    me, secret = leaders.index(info.rank), wire.derive(info.secret, "doctor")
    rate = next((each.mbits for each in network.interfaces() if each.address == info.address), 0)
    links = []
    with contextlib.closing(wire.Listener(info.address, secret, _serve)) as listener:
        endpoints = info.gather("doctor/ports", [info.address, listener.port, rate], leaders)
        for number, turn in enumerate(schedule(len(leaders))):
            if me in turn:
                address, port, their_rate = endpoints[turn[me]]
                link = {"from": turn[me], "to": me, "rate_mbits": min(rate, their_rate), "error": None}
                try:
                    latency, mbits = _sample(address, port, secret)
                    expected = min(link["rate_mbits"] or ONE_STREAM_MBITS, ONE_STREAM_MBITS)
                    if mbits < expected / 2:  # it may have been a busy moment
                        mbits = max(mbits, _sample(address, port, secret)[1])
                    links.append({**link, "latency_us": round(latency, 1), "mbits": round(mbits, 1)})
                except OSError as error:
                    links.append({**link, "latency_us": None, "mbits": None, "error": str(error)})
            info.gather(f"doctor/turn{number}", None, leaders)
    return links


def _serve(channel: wire.Channel) -> None:
    with contextlib.closing(channel):
        while channel.receive(_SILENT_SECONDS) == b"ping":
            channel.send(b"pong")
        channel.socket.settimeout(_SILENT_SECONDS)
        block = bytes(_BLOCK)
        while True:  # until the receiver hangs up
            channel.socket.sendall(block)


def _sample(address: str, port: int, secret: bytes) -> tuple[float, float]:
    """Half the median round trip in microseconds, and the megabits a second that arrive."""

    def drain(seconds: float) -> float:
        began, total = time.perf_counter(), 0
        while (passed := time.perf_counter() - began) < seconds:
            if not (count := sock.recv_into(block)):
                raise ConnectionError("the sender hung up")
            total += count
        return total * 8e-6 / passed

    channel = wire.dial(address, port, secret, _SILENT_SECONDS)
    with channel.socket as sock:
        trips: list[float] = []
        while len(trips) < _PINGS and sum(trips) < 1:
            began = time.perf_counter()
            channel.send(b"ping")
            if channel.receive(_SILENT_SECONDS) is None:
                raise TimeoutError("timed out")
            trips.append(time.perf_counter() - began)
        channel.send(b"stream")
        sock.settimeout(_SILENT_SECONDS)
        block = bytearray(_BLOCK)
        drain(max(_WARM_SECONDS, 20 * min(trips)))  # TCP opens its window a round trip at a time
        return statistics.median(trips) / 2 * 1e6, drain(_TIMED_SECONDS)
