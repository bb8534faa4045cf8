import contextlib
import tempfile
from pathlib import Path

import pytest

from cluster import Cluster, Unavailable
from health.jobs import Site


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
    with _site.sweeping():
        yield _site


@pytest.fixture
def two_hosts(site):
    if not site.cluster:
        pytest.skip("two hosts need the test cluster")
    return site
