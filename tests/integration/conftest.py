import pytest

from tests.integration.harness import Lab, Sandbox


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
