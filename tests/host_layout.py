"""Lets running ranks take themselves to be on other hosts, for layouts that no shared pool has."""

import contextlib

from rondel.runtime import job


@contextlib.contextmanager
def spread_over(hosts):
    """Only int8 and local steps follow this; the transports stay. None leaves the real hosts."""
    known = job.current.routes.hosts
    before, index = known[:], job.current.host_index
    known[:] = hosts or before
    job.current.host_index = next(at for at, host in enumerate(known) if job.current.rank in host)
    try:
        yield known[:]
    finally:
        known[:], job.current.host_index = before, index
