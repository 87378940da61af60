"""Resources that refuse a stale holder: FencedValue, and the SQL recipe."""

import asyncio
import os
import runpy
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from asynclock import FencedValue, Lock, LockLost, MultiLock, RWLock, Semaphore, Store
from tests.support.steps import key_of

DOCS = Path(__file__).parents[2] / "docs"
RECIPE = DOCS / "examples" / "sql_fence.py"


@pytest.fixture
async def overlapping(redis, name):
    """Two leases that both pass `check()`, as after a failover that forgot the older one."""
    lock = Lock(redis, name, ttl=600)
    old = await lock.acquire()
    await redis.delete(key_of(name))
    new = await lock.acquire()
    old.check()
    return old, new


@pytest.fixture
def stock(redis):
    return FencedValue(redis, "stock")


async def test_a_value_passes_from_one_holder_to_the_next(redis, stock, name):
    async with Lock(redis, name) as lease:
        assert await stock.get(lease) is None
        await stock.set(lease, 5)
        await stock.set(lease, b"\xff\0")
    async with Lock(redis, name) as lease:
        assert await stock.get(lease) == b"\xff\0"
        await stock.set(lease, "")
        assert await stock.get(lease) == b""
    assert await redis.hget("stock", "fence") == b"%d" % lease.fence


@pytest.mark.parametrize("protocol", [2, 3])
async def test_a_value_is_decoded_as_the_client_would(server, name, protocol):
    async with server.client(decode_responses=True, protocol=protocol) as client:
        store = Store(client)
        value = FencedValue(store, "greeting")
        async with Lock(store, name) as lease:
            assert await value.get(lease) is None
            await value.set(lease, "grüß")
            assert await value.get(lease) == "grüß"


@pytest.mark.parametrize("newer", ["get", "set"])
@pytest.mark.parametrize("older", ["get", "set"])
async def test_the_server_refuses_an_older_fence(stock, overlapping, newer, older):
    old, new = overlapping
    await stock.set(old, 10)
    await (stock.get(new) if newer == "get" else stock.set(new, 10))
    with pytest.raises(LockLost, match=f"has seen fence {new.fence}"):
        await (stock.get(old) if older == "get" else stock.set(old, 9))
    assert old.remaining == 0
    assert await stock.get(new) == b"10"


async def test_a_write_that_lands_late_is_refused(server, proxy, redis, stock, name):
    async with proxy.client() as slow:
        await slow.ping()
        async with Lock(redis, name) as old:
            proxy.hold_requests()
            late = asyncio.create_task(FencedValue(slow, "stock").set(old, "late"))
            await asyncio.sleep(0)
        async with Lock(redis, name) as new:
            await stock.set(new, "current")
            proxy.release()
            with pytest.raises(LockLost, match="has seen fence"):
                await late
            assert await stock.get(new) == b"current"


async def test_a_refusal_ends_the_block_even_if_it_is_swallowed(stock, overlapping):
    old, new = overlapping
    await stock.get(new)
    with pytest.raises(LockLost, match="has seen fence"):
        async with old:
            with pytest.raises(LockLost):
                await stock.get(old)
            await asyncio.sleep(20)


async def test_an_ended_lease_is_refused_before_redis_is_asked(redis, stock, name):
    lease = await Lock(redis, name).acquire()
    await lease.release()
    with pytest.raises(LockLost):
        await stock.set(lease, 1)
    assert not await redis.exists("stock")


async def test_only_exclusive_leases_are_taken(redis, stock):
    for shared in (RWLock(redis, "rw").read(), Semaphore(redis, "permits", 1)):
        async with shared as lease:
            with pytest.raises(TypeError, match="exclusive"):
                await stock.get(lease)
            with pytest.raises(TypeError, match="exclusive"):
                await stock.set(lease, 1)
    with pytest.raises(TypeError, match="Lease"):
        await stock.get(lease.fence)
    assert not await redis.exists("stock")
    for exclusive in (RWLock(redis, "rw").write(), MultiLock(redis, ["rw", "other"])):
        async with exclusive as lease:
            await stock.set(lease, 1)
            assert await stock.get(lease) == b"1"


def test_a_bad_client_or_key_is_an_error(server):
    with pytest.raises(TypeError, match="synchronous"):
        FencedValue(server.admin, "stock")
    with pytest.raises(TypeError, match="key"):
        FencedValue(server.client(), 1)
    with pytest.raises(ValueError, match="empty"):
        FencedValue(server.client(), "")


@pytest.fixture
def sql():
    recipe = SimpleNamespace(**runpy.run_path(str(RECIPE)))
    with closing(sqlite3.connect(":memory:")) as recipe.db:
        recipe.db.executescript(recipe.SCHEMA)
        recipe.db.execute("INSERT INTO stock (item, quantity) VALUES ('tea', 10)")
        yield recipe


async def test_the_sql_recipe_refuses_a_write_after_a_newer_read(sql, overlapping):
    old, new = overlapping
    seen_by_old = sql.read(sql.db, old, "tea")
    seen_by_new = sql.read(sql.db, new, "tea")
    with pytest.raises(LockLost):
        sql.write(sql.db, old, "tea", seen_by_old - 3)
    sql.write(sql.db, new, "tea", seen_by_new - 1)
    assert sql.read(sql.db, new, "tea") == 9


async def test_the_sql_recipe_refuses_a_read_after_a_newer_write(sql, overlapping):
    old, new = overlapping
    sql.write(sql.db, new, "tea", 4)
    with pytest.raises(LockLost):
        sql.read(sql.db, old, "tea")
    assert sql.db.execute("SELECT quantity, fence FROM stock").fetchall() == [(4, new.fence)]


async def test_the_sql_recipe_tells_a_missing_row_from_a_newer_fence(sql, overlapping):
    with pytest.raises(KeyError):
        sql.read(sql.db, overlapping[1], "coffee")


def test_the_sql_example_runs(server):
    environment = {**os.environ, "REDIS_URL": server.url}
    output = subprocess.check_output([sys.executable, RECIPE], env=environment, text=True)
    assert "was refused" in output
    assert output.endswith("9 left\n")


async def test_the_fenced_value_example_of_the_manual_runs(redis):
    example = (DOCS / "fencing.md").read_text().split("```python\n")[1].split("```")[0]
    namespace = {}
    exec(example, namespace)
    assert [await namespace["next_invoice"](redis) for _ in range(3)] == [1, 2, 3]
