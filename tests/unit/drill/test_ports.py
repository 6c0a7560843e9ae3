"""A sandbox chooses its ports some seconds before its nodes listen on them."""

import socket
from contextlib import closing

import pytest

from sacctl.base.errors import Unreachable
from sacctl.drill.sandbox.nodes import Ports


def test_a_port_on_which_nothing_listens_yet_is_not_given_to_a_second_sandbox():
    with closing(Ports()) as first, closing(Ports()) as second:
        port = first.take(range(15000, 16000))
        socket.create_server(("127.0.0.1", port)).close()
        with pytest.raises(Unreachable):
            second.take(range(port, port + 1))
