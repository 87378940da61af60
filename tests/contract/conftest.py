"""Runs each test on every topology, for every primitive, and on every kind of event loop."""

import asyncio
import sys
from contextlib import ExitStack

import pytest
import uvloop

from tests.contract.sites import KINDS, ClusterSite, Contest, FakeServer, QuorumSite, Site
from verify.rig.servers import Server
from verify.rig.topologies import Cluster, SentinelGroup

NO_FAILOVER = 120  # tests here freeze servers, and the next test needs the same primaries


def eager_loop():
    loop = asyncio.new_event_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


def pytest_asyncio_loop_factories(config, item):
    loops = {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}
    return loops | ({"eager": eager_loop} if sys.version_info >= (3, 12) else {})


def pytest_configure(config):
    config.addinivalue_line("markers", "not_on(*topologies): where a promise is not made")


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if _applies(item)]


def _applies(item):
    if "site" not in item.fixturenames or not item.nodeid.startswith("tests/contract/"):
        return True
    params = item.callspec.params
    topology = params["site"]
    if any(topology in mark.args for mark in item.iter_markers("not_on")):
        return False
    if topology == "quorum" and params.get("contest", "lock") not in ("lock", "multi"):
        return False
    loop = params.get("_asyncio_loop_factory", asyncio.new_event_loop)
    return topology == "single" or loop is asyncio.new_event_loop


# These end with the folder of tests that uses them, because even an idle server takes CPU time.
@pytest.fixture(scope="package")
def shared_servers():
    with ExitStack() as stack:
        yield [stack.enter_context(Server()) for _ in range(3)]


@pytest.fixture(scope="package")
def shared_sentinels():
    with SentinelGroup(failure_timeout=NO_FAILOVER) as group:
        yield group


@pytest.fixture(scope="package")
def shared_cluster():
    with Cluster(failure_timeout=NO_FAILOVER) as cluster:
        yield cluster


@pytest.fixture(params=["single", "sentinel", "cluster", "quorum", "fakeredis"])
async def site(request, name):
    shared = request.getfixturevalue
    match request.param:
        case "single":
            site = Site(shared("shared_servers")[:1], name)
        case "sentinel":
            group = shared("shared_sentinels")
            site = Site([group.primary()], name, group)
        case "cluster":
            cluster = shared("shared_cluster")
            site = ClusterSite(cluster.servers, name, cluster)
        case "quorum":
            site = QuorumSite(shared("shared_servers"), name)
        case "fakeredis":
            site = Site([FakeServer()], name)
    yield site
    for client in site.clients:
        await client.aclose()


@pytest.fixture(params=KINDS)
def contest(request, site):
    return Contest(site, request.param)
