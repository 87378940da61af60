from contextlib import ExitStack

import pytest

from tests.support.proxy import Proxy
from tests.support.servers import Server


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def stream(server, stack):
    """The proxy through which `server.replicas[0]` follows. After `hold_replies()` that replica
    stays online and prompt, but gets no write and so acknowledges none."""
    stream = stack.enter_context(Proxy(server.port))
    server.add_replica(via=stream)
    return stream


@pytest.fixture
def servers(stack):
    return [stack.enter_context(Server()) for _ in range(3)]


@pytest.fixture
def proxies(servers, stack):
    return [stack.enter_context(Proxy(server.port)) for server in servers]
