import gc

import pytest

from elastic.warm import interpreter
from ranks import Pools

pytest_plugins = ["cluster"]
_ALSO_WITH_JOBS = (
    "test_activity.py",
    "test_cluster.py",
    "test_docs.py",
    "test_examples.py",
    "test_failures.py",
    "test_surface.py",
)


@pytest.fixture(scope="session")
def ranks(python):
    """`ranks(3, "shm").run(function, ...)` calls a function on running ranks and returns their results."""
    with Pools(python) as pools:
        yield pools.get


@pytest.fixture(scope="session")
def python():
    with interpreter() as command:
        yield command


def pytest_generate_tests(metafunc):
    """Each `transport` insists on itself, so that a fallback cannot pass in its place.

    "hosts" and "mpi" spread the ranks over two hosts. MPI only moves data, so it gets the tests of that.
    """
    given = any("transport" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "transport" in metafunc.fixturenames and not given:
        moves_data = metafunc.definition.path.name in ("test_contract.py", "test_collectives.py")
        metafunc.parametrize("transport", ["shm", "gloo", "hosts", *["mpi"] * moves_data])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` runs the tests that start jobs and wait beside those that share ranks.

    The two groups should take equally long on a fresh machine, where the second compiles the simulated GPU.
    """
    gc.freeze()  # or each full collection would walk all that the test modules have imported
    for item in items:
        starts_jobs = item.path.parent.name in ("bootstrap", "data", "doctor", "elastic", "health", "launch")
        starts_jobs |= item.path.name in _ALSO_WITH_JOBS
        starts_jobs |= item.path.name == "test_start.py" and "ranks" not in item.fixturenames
        item.add_marker(pytest.mark.xdist_group("jobs" if starts_jobs else "calls"))
