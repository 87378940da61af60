from functools import partial

import pytest

from asynclock import Lock, Store
from tests.support.actors import LONG, cycle
from tests.support.observing import no_stray_errors  # noqa: F401


@pytest.fixture
def key(name):
    return f"asynclock:{name}"


@pytest.fixture
def lock(redis, name):
    """Makes a Lock on the test's name. By default, no renewal or expiry comes into the test."""
    return partial(Lock, redis, name, ttl=LONG)


@pytest.fixture
def rival(redis, name):
    """As `lock`, in a store of its own, as another process would have."""
    return partial(Lock, Store(redis), name, ttl=LONG)


@pytest.fixture
async def remote(proxy, name):
    """As `lock`, through the proxy, with its connections open."""
    async with proxy.client() as client:
        await cycle(Lock(client, name))
        yield partial(Lock, client, name, ttl=LONG)


@pytest.fixture
def leftovers(server, name):
    """Lists the keys of the test's name: the lock's and its queue's."""
    return lambda: server.admin.keys(f"*{name}*")
