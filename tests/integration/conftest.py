import pytest

from tests.integration.harness import Lab, Sandbox

SLOWEST = "findings", "split", "failover", "status", "handover", "drill", "blocked", "partitions"


def pytest_collection_modifyitems(items):
    """The slowest modules start first, so that none is left to run alone at the end."""
    ranks = {f"test_{name}.py": rank for rank, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


@pytest.fixture(scope="session")
def sandbox():
    """Each test process has its own, so a test may restart it. A module may override this."""
    sandbox = Sandbox()
    yield sandbox
    sandbox.close()


@pytest.fixture
def lab(sandbox, tmp_path):
    lab = Lab(sandbox, tmp_path)
    yield lab
    lab.close()


@pytest.fixture(params=["classic", "quorum"])
def kind(request):
    return request.param


@pytest.fixture
def isolated(lab):
    """The nodes to restore. With Mnesia, one that was given up rejoins only by a restart."""
    nodes = []
    yield nodes
    for action in ("mend", "kill", "start") if nodes else ():
        lab.run("node", action, *nodes)
