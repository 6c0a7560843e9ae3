import pytest
from hypothesis import HealthCheck, settings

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
