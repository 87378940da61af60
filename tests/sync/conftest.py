from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from redis import Redis

from asynclock import sync
from tests.contract.conftest import shared_cluster, shared_sentinels, shared_servers  # noqa: F401
from tests.support.actors import LONG


@pytest.fixture
def client(server):
    with Redis.from_url(server.url) as client:
        yield client


@pytest.fixture
def sync_lock(client, name):
    return partial(sync.Lock, client, name, ttl=LONG)


@pytest.fixture
def elsewhere():
    """Runs a function in another thread, and returns its future."""
    with ThreadPoolExecutor(16) as pool:
        yield pool.submit


def pytest_configure(config):
    config.addinivalue_line("markers", "not_on(*topologies): where a promise is not made")


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if _applies(item)]


def _applies(item):
    """The contract runs for every primitive on one server, and for a Lock everywhere else."""
    if not item.nodeid.startswith("tests/sync/test_contract.py"):
        return True
    topology, kind = (item.callspec.params[each] for each in ("site", "kind"))
    if any(topology in mark.args for mark in item.iter_markers("not_on")):
        return False
    return topology == "single" or kind == "lock"
