from contextlib import suppress

import psutil
import pytest

from tests.integration.harness import eventually, free_port, stream

pytestmark = pytest.mark.any_version


@pytest.mark.parametrize(
    ("verb", "children"),
    [("consume", ["guardian.py", "health_server"]), ("drill", ["guardian.py", "--retry-connect"])],
)
def test_ps_shows_no_password_of_a_command_or_its_children(lab, monkeypatch, verb, children):
    """C19."""
    monkeypatch.setenv("COLD_START", "1")  # A forked command has another's command line.
    lab.declare()
    user = lab.user("administrator", ".*", ".*", ".*", password="s3cr3t")["SACCTL_USERNAME"]
    url = lab.url.replace("guest:guest", f"{user}:s3cr3t")
    api = lab.sandbox.apis[0].replace("://", f"://{user}:s3cr3t@")
    words = ["q", "--listen", free_port(), *stream("cat")] if verb == "consume" else []
    parent = psutil.Process(lab.start(verb, "--url", url, f"--api={api}", *words).pid)

    def with_all_children():
        with suppress(psutil.NoSuchProcess):
            family = parent, *parent.children(recursive=True)
            shown = " ".join(word for each in family for word in each.cmdline())
            return all(child in shown for child in children) and shown

    assert "s3cr3t" not in eventually(with_all_children)
