"""Connects the ranks as a tree: each to the first rank of its host by a Unix socket, and those to rank 0."""

import contextlib
import json
import os
import queue

from rondel import settings
from rondel.bootstrap.rendezvous import JobInfo
from rondel.errors import StartError, name_ranks
from rondel.net import wire

Links = dict[int, wire.Channel]  # by the rank at the other end


def connect(info: JobInfo, copies: int) -> list[Links]:
    """Collective. This rank's links to its parent and children, in each of several `copies` of the tree.

    Nothing listens once it has returned. Nobody may send on a link until all ranks have returned.
    """
    first, *neighbours = info.host
    parent = None if info.rank == 0 else 0 if info.rank == first else first
    near, far = neighbours if info.rank == first else [], info.leaders[1:] if info.rank == 0 else []
    trees: list[Links] = [{} for _ in range(copies)]
    arrivals: queue.Queue[tuple[bytes | None, wire.Channel]] = queue.Queue()
    with contextlib.ExitStack() as listening:

        def listen(address: str) -> tuple[str, int]:
            listener = wire.Listener(address, info.secret, lambda link: arrivals.put((link.receive(), link)))
            listening.callback(listener.close)
            return address, listener.port

        # The secret admits a neighbour, which need not be the same user if it runs in another container.
        own = near and listen(f"{wire.UNIX}rondel-{os.urandom(16).hex()}"), far and listen(info.address)
        endpoints = info.exchange("tree", own, [] if parent is None else [parent])
        try:
            for copy, links in enumerate(trees):
                if parent is not None:
                    address, port = endpoints[parent][info.rank == first]
                    links[parent] = wire.dial(address, port, info.secret)
                    links[parent].send(json.dumps([copy, info.rank]).encode())
            for _ in (near + far) * copies:
                greeting, link = arrivals.get(timeout=settings.start_timeout())
                copy, rank = json.loads(greeting or b"")
                trees[copy][rank] = link
        except OSError as error:
            raise StartError(f"rank {info.rank} could not connect to rank {parent}: {error}") from error
        except queue.Empty:
            missing = name_ranks({rank for rank in near + far for links in trees if rank not in links})
            raise StartError(f"{missing} did not connect to rank {info.rank} at {info.address}.") from None
    return trees
