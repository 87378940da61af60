import asyncio
import gc
import os
import signal
import uuid
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import pytest

from asynclock import Lock, Store
from asynclock._core import background
from asynclock._redis import renewer
from asynclock._redis.claims.release import Release
from tests.support.actors import LONG, cycle
from tests.support.processes import python_path
from verify.rig.proxy import Proxy
from verify.rig.servers import Server

pytest_plugins = ["tests.support.stray_errors"]

# A background job or nohup ignores these, and the programs under test would inherit that.
# A handler is not inherited.
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def take_own_share_of_cpu():
    """Linux shares the CPU out by session, and only then by process. As one session, all workers
    would stand still together beside the programs that they start, which each have their own."""
    if os.getsid(0) != os.getpid():
        os.setsid()
    with suppress(OSError):  # A session has a niceness of its own, where there is such sharing.
        Path("/proc/self/autogroup").write_text(str(os.nice(0)))


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        take_own_share_of_cpu()
    gc.set_threshold(10_000)  # At Python's default, collections take a tenth of the CPU time.
    config.addinivalue_line("markers", "server(*args, config): how the `server` fixture starts")
    config.addinivalue_line("markers", "shares_server: for short tests that do theirs no harm")
    config.addinivalue_line("markers", "plain_start: its programs run without `quick_start`")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Nearly all that is made here is kept, so a search for garbage would be wasted."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_logstart():
    """A full collection of what pytest and earlier tests keep would pause the process for a third
    of a second, which to a lock is a stalled holder. So each test collects only its own objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_grace_period(request, monkeypatch):
    """Each test has a new server, and would wait out its grace period. The tests of that period,
    on real servers and simulated ones, get the library's defaults."""
    if request.path.parent.name not in ("servers", "simulation", "measuring"):
        monkeypatch.setenv("ASYNCLOCK_RESTART_GRACE", "0")


@pytest.fixture(autouse=True)
def quick_start(request, monkeypatch):
    """See tests/support/quick_start and tests/support/processes.py. What is measured or
    type-checked starts as a user's would."""
    is_plain = request.path.parent.name in ("measuring", "simulation", "typing")
    if not (is_plain or request.node.get_closest_marker("plain_start")):
        inherited = filter(None, [os.environ.get("PYTHONPATH")])
        monkeypatch.setenv("PYTHONPATH", python_path(*inherited))


@pytest.fixture(autouse=True)
def no_inherited_work():
    """The background thread would go on renewing and releasing what earlier tests left behind, and
    for that it would dial their servers, which are gone, many times a second."""

    async def abandon():
        for site in sites:
            for holder in site.holders.copy().values():
                holder.disown()
                site.forget(holder)
            if session := site.sessions.get(asyncio.get_running_loop()):
                for errand in list(session.errands):
                    if isinstance(errand, Release):
                        errand._end(None)
                await renewer.current().rest(session)

    if sites := list(renewer.current()._sites):
        background.current().submit(abandon).result()


@pytest.fixture
def server(request):
    """A fresh redis-server that the test may do anything to."""
    if request.node.get_closest_marker("shares_server"):
        yield request.getfixturevalue("server_of_module")
        return
    mark = request.node.get_closest_marker("server") or pytest.mark.server
    with Server(*mark.args, **mark.kwargs) as server:
        yield server


@pytest.fixture(scope="module")
def server_of_module():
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


@pytest.fixture
def key(name):
    return f"asynclock:{name}"


@pytest.fixture
def lock(redis, name):
    """Makes a Lock on the test's name. By default, no renewal or expiry comes into the test."""
    return partial(Lock, redis, name, ttl=LONG)


@pytest.fixture
def rival(server, name):
    """As `lock`, on connections of its own, as another process would have."""
    return partial(Lock, Store(server.client(client_name="rival")), name, ttl=LONG)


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


@pytest.fixture
async def far_store(proxy, name):
    """A store behind the proxy, with its connections open."""
    async with proxy.client() as client, Store(client, replicas=0) as store:
        await cycle(Lock(store, name))
        yield store
        proxy.heal()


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
