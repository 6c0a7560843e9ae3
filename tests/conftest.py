from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

ON_A_BROKER = Path(__file__).with_name("integration")

pytest.register_assert_rewrite("tests.integration.harness")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    """A test that needs no broker is quick, unless it says otherwise."""
    if not item.path.is_relative_to(ON_A_BROKER) and not item.get_closest_marker("long"):
        item.add_marker(pytest.mark.quick)
