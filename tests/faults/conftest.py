import contextlib
import tempfile
from pathlib import Path

import pytest

from cluster import Cluster, Unavailable
from faults.jobs import Job, Site


@pytest.fixture(scope="session")
def _site():
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rondel-faults-", dir="/tmp")))
        cluster = None
        with contextlib.suppress(Unavailable):
            cluster = stack.enter_context(Cluster(slurm=False))
        yield stack.enter_context(contextlib.closing(Site(cluster, root)))


@pytest.fixture
def site(_site):
    yield _site
    _site.sweep()


@pytest.fixture
def two_hosts(site):
    if not site.cluster:
        pytest.skip("two hosts need the test cluster")
    return site


@pytest.fixture
def matrix(site):
    """Starts a scene through each door, on one host and, with the test cluster, on two.

    Calls between hosts pass through rank 0 and through rank 2, so on two hosts those are the culprits.
    """

    def start(scene, **env):
        turn = len(scene) % 2
        cells = [("horovod", 1, turn), ("backend", 1, 1 - turn)]
        cells += [("horovod", 2, 2 * turn), ("backend", 2, 2 - 2 * turn)] if site.cluster else []
        return [Job(site, door, hosts, scene, culprit, **env) for door, hosts, culprit in cells]

    return start
