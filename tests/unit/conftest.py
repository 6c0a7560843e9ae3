import socket

import pytest

from tests.integration.harness import clean_environment, run


@pytest.fixture
def offline(tmp_path):
    """Runs sacctl against a port that is ours and refuses, so that a try to connect would show."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*closed.getsockname())
        nowhere = {"SACCTL_URL": f"amqp://{address}", "SACCTL_API": f"http://{address}"}
        base = clean_environment() | nowhere | {"XDG_CONFIG_HOME": str(tmp_path)}

        def run_offline(*args, env=None, **options):
            return run(*args, env=base | (env or {}), cwd=tmp_path, **options)

        yield run_offline
