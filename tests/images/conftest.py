import socket

import pytest


@pytest.fixture(scope="session")
def is_offline():
    """In a namespace with only loopback, these tests can use only what was fetched before."""
    return [name for _, name in socket.if_nameindex()] == ["lo"]
