from contextlib import ExitStack, closing

import pytest

from tests.simulation.lab import Lab
from tests.simulation.rabbit.line import V3, V40, V43
from tests.simulation.world import Interference


@pytest.fixture
def new_lab():
    """Each call ends the world that the last one made."""
    with ExitStack() as stack:

        def make(*args, **settings):
            stack.close()
            return stack.enter_context(closing(Lab(*args, **settings)))

        yield make


@pytest.fixture(params=[V3, V40, V43], ids=["3.10", "4.0", "4.3"])
def lab(request, new_lab):
    return new_lab(request.param)


@pytest.fixture(params=["classic", "quorum"])
def kind(request):
    return request.param


@pytest.fixture
def failing():
    """Makes the API answer 500 wherever the path, joined by spaces, has this text."""

    class Failing(Interference):
        def __init__(self, text):
            self._text = text

        async def on_http(self, process, method, path, carry_out):
            return (500, None) if self._text in " ".join(path) else carry_out()

    return Failing
