"""Connects the ranks as a tree: each to the first rank of its host, and those to rank 0."""

import queue
from dataclasses import dataclass

from rondel import settings
from rondel.bootstrap.rendezvous import Meeting
from rondel.errors import StartError, name_ranks
from rondel.net import wire


@dataclass
class Branch:
    """One rank's connections."""

    parent: int | None
    links: dict[int, wire.Channel]  # by the rank at the other end, the parent included
    below: dict[int, list[int]]  # for each child, the ranks that are reached through it


def connect(meeting: Meeting, topic: str) -> Branch:
    """Collective. Nothing listens once it has returned."""
    host = next(ranks for ranks in meeting.hosts if meeting.rank in ranks)
    parent = None if meeting.rank == 0 else 0 if meeting.rank == host[0] else host[0]
    below = {rank: [rank] for rank in host[1:]} if meeting.rank == host[0] else {}
    if meeting.rank == 0:
        below |= {ranks[0]: ranks for ranks in meeting.hosts[1:]}
    arrivals: queue.Queue[tuple[bytes | None, wire.Channel]] = queue.Queue()
    listener = wire.Listener(
        meeting.address, meeting.secret, lambda link: arrivals.put((link.receive(), link))
    )
    links = {}
    try:
        places = meeting.exchange(topic, [meeting.address, listener.port] if below else None)
        if parent is not None:
            links[parent] = wire.dial(places[parent][0], places[parent][1], meeting.secret)
            links[parent].send(str(meeting.rank).encode())
        for _ in below:
            rank, link = arrivals.get(timeout=settings.start_timeout())
            links[int(rank or 0)] = link
    except OSError as error:
        raise StartError(f"rank {meeting.rank} could not connect to rank {parent}: {error}") from error
    except queue.Empty:
        missing = name_ranks(below.keys() - links.keys())
        raise StartError(f"{missing} did not connect to rank {meeting.rank} at {meeting.address}.") from None
    finally:
        listener.close()
    return Branch(parent, links, below)
