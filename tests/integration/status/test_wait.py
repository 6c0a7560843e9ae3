import pytest

pytestmark = pytest.mark.any_version


@pytest.mark.quick
def test_no_standbys_still_means_an_active_consumer(lab):
    """C18."""
    lab.declare()
    for more in [], ["--drained"]:
        said = lab.run("wait", "q", "--standbys", 0, *more, "--timeout", 0, code=1).stderr
        assert "no confirmed active consumer" in said
    lab.worker("a")
    lab.run("wait", "q", "--standbys", 0)
