import pytest
from ranks import Pools

pytest_plugins = ["cluster"]


@pytest.fixture(scope="session")
def ranks():
    """`ranks(3, "shm").run(function, ...)` calls a function on running ranks and returns their results."""
    with Pools() as pools:
        yield pools.get


@pytest.fixture(params=["shm", "gloo"])
def transport(request):
    """Each insists on its transport, so that a fallback cannot pass in its place."""
    return request.param
