import signal
import uuid

import pytest

from tests.support.proxy import Proxy
from tests.support.servers import Server

# A background job or nohup ignores these, and the programs under test would inherit that.
# A handler is not inherited.
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture
def server():
    """A fresh redis-server that the test may do anything to."""
    with Server() as server:
        yield server


@pytest.fixture
async def redis(server):
    async with server.client() as client:
        yield client


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture
def name():
    return f"order:{uuid.uuid4().hex[:12]}"
