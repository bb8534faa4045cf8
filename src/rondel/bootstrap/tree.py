"""Connects the ranks as a tree: each to the first rank of its host, and those to rank 0."""

import queue
from dataclasses import dataclass

from rondel import settings
from rondel.bootstrap.rendezvous import JobInfo
from rondel.errors import StartError, name_ranks
from rondel.net import wire


@dataclass
class Branch:
    """One rank's connections."""

    parent: int | None
    links: dict[int, wire.Channel]  # by the rank at the other end, the parent included
    below: dict[int, list[int]]  # for each child, the ranks that are reached through it


def connect(info: JobInfo, topic: str) -> Branch:
    """Collective. Nothing listens once it has returned."""
    host = next(ranks for ranks in info.hosts if info.rank in ranks)
    parent = None if info.rank == 0 else 0 if info.rank == host[0] else host[0]
    below = {rank: [rank] for rank in host[1:]} if info.rank == host[0] else {}
    if info.rank == 0:
        below |= {ranks[0]: ranks for ranks in info.hosts[1:]}
    arrivals: queue.Queue[tuple[bytes | None, wire.Channel]] = queue.Queue()
    listener = wire.Listener(info.address, info.secret, lambda link: arrivals.put((link.receive(), link)))
    links = {}
    try:
        endpoints = info.exchange(topic, [info.address, listener.port] if below else None)
        if parent is not None:
            links[parent] = wire.dial(endpoints[parent][0], endpoints[parent][1], info.secret)
            links[parent].send(str(info.rank).encode())
        for _ in below:
            rank, link = arrivals.get(timeout=settings.start_timeout())
            links[int(rank or 0)] = link
    except OSError as error:
        raise StartError(f"rank {info.rank} could not connect to rank {parent}: {error}") from error
    except queue.Empty:
        missing = name_ranks(below.keys() - links.keys())
        raise StartError(f"{missing} did not connect to rank {info.rank} at {info.address}.") from None
    finally:
        listener.close()
    return Branch(parent, links, below)
