"""Bad input, odd names, and keys that are not locks."""

import copy
import pickle
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from math import inf, nan
from multiprocessing import get_context
from unittest.mock import AsyncMock

import pytest
import redis as synchronous
from redis.asyncio import Redis

import asynclock
from asynclock import Election, Lock, MultiLock, RWLock, Semaphore, Store, sync
from tests.support.actors import LONG, line_up

MAKERS = {
    "lock": Lock,
    "semaphore": lambda redis, name, **options: Semaphore(redis, name, 2, **options),
    "rwlock": RWLock,
    "multi": lambda redis, name, **options: MultiLock(redis, ["fine", name], **options),
    "election": Election,
}
ODD_NAMES = [
    *("{", "}", "{}", "a}b", "a{b}c", "{a}", "a", "a:queue", "{a}:queue", "q:a", "fence", "wake:a"),
    *(" ", "a b", "a\r\nb", "*", "[a]", "\\", "%s", "%20", "'; --", "订单", "🔒", "\udcff"),
    *("x" * 1024, "é" * 512),
]


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("", ValueError, "empty"),
        (None, TypeError, "must be a str"),
        (42, TypeError, "must be a str"),
        (b"order", TypeError, "must be a str"),
        ("a\0b", ValueError, "NUL"),
        pytest.param("x" * 1025, ValueError, "1024 bytes", id="long"),
        pytest.param("é" * 513, ValueError, "1024 bytes", id="long in bytes"),
    ],
)
def test_a_bad_name_is_refused_when_the_lock_is_built(make, name, error, message):
    with pytest.raises(error, match=message):
        make(Redis(), name)


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        *(("ttl", value, ValueError) for value in (nan, inf, 0.099, 0, -1, timedelta(0))),
        *(("ttl", value, TypeError) for value in (None, "10", True, [10])),
        *(("wait", value, ValueError) for value in (-0.001, nan, timedelta(seconds=-1))),
        *(("max_hold", value, ValueError) for value in (0, -1, nan)),
        *(("min_hold", value, ValueError) for value in (-1, nan, inf)),
        ("wait", "1", TypeError),
        ("timeout", 10, TypeError),
        *((option, "false", TypeError) for option in ("reentrant", "cancel_on_loss")),
        ("label", b"job", TypeError),
        pytest.param("label", "é" * 129, ValueError, id="long label"),
    ],
)
def test_a_bad_option_is_refused_by_its_name(option, value, error):
    with pytest.raises(error, match=option):
        Lock(Redis(), "name", **{option: value})


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_the_timeout_of_redis_py_is_refused_with_the_three_things_it_might_mean(make):
    with pytest.raises(TypeError, match=r"'timeout'.*ttl.*max_hold.*wait") as caught:
        make(Redis(), "name", timeout=10)
    assert "Primitive" not in str(caught.value)


def test_an_option_equal_to_a_good_one_is_still_checked():
    Lock(Redis(), "name", ttl=1)
    with pytest.raises(TypeError, match="ttl"):
        Lock(Redis(), "name", ttl=True)


APIS = pytest.mark.parametrize(("api", "client"), [(asynclock, Redis), (sync, synchronous.Redis)])
ARGUMENTS = {
    "Lock": ("name",),
    "Semaphore": ("name", 2),
    "RWLock": ("name",),
    "MultiLock": (["name"],),
    "Election": ("name",),
    "locked": ("name",),
}


@APIS
@pytest.mark.parametrize("kind", ARGUMENTS)
def test_a_positional_option_is_told_to_use_a_keyword(api, client, kind):
    with pytest.raises(TypeError, match="no positional option: give it by keyword, as in ttl=10"):
        getattr(api, kind)(client(), *ARGUMENTS[kind], 10)


async def test_a_positional_argument_of_acquire_is_told_how_to_try_once():
    with pytest.raises(TypeError, match="try_acquire"):
        await Lock(Redis(), "name").acquire(False)
    with pytest.raises(TypeError, match="try_acquire"):
        sync.Lock(synchronous.Redis(), "name").acquire(False)


@pytest.mark.parametrize("kind", [*ARGUMENTS, "FencedValue"])
@pytest.mark.parametrize("wrong", ["redis://localhost", synchronous.ConnectionPool(), None])
def test_what_is_no_client_is_told_the_kind_that_would_work(kind, wrong):
    arguments = ARGUMENTS.get(kind, ("key",))
    with pytest.raises(TypeError, match=r"redis\.asyncio"):
        getattr(asynclock, kind)(wrong, *arguments)
    with pytest.raises(TypeError, match=r"redis\.Redis") as caught:
        getattr(sync, kind)(wrong, *arguments)
    assert "asyncio" not in str(caught.value)


def test_a_lock_that_is_sent_to_another_process_says_to_build_it_there():
    locks = [
        getattr(api, kind)(client(), *arguments)
        for api, client in [(asynclock, Redis), (sync, synchronous.Redis)]
        for kind, arguments in {**ARGUMENTS, "FencedValue": ("key",)}.items()
        if kind != "locked"
    ]
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        for lock in locks:
            with pytest.raises(TypeError, match="build it in the worker"):
                pool.submit(repr, lock).result()


async def test_a_lease_cannot_be_pickled_and_says_what_can(lock):
    async with lock() as lease:
        with pytest.raises(TypeError, match="detach"):
            pickle.dumps(lease)


def test_settings_that_have_a_lock_in_them_can_be_copied():
    lock = Lock(Redis(), "name")
    assert copy.deepcopy({"lock": lock}) == {"lock": copy.copy(lock)}


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("prefix", b"p", TypeError),
        ("prefix", "a\0", ValueError),
        ("prefix", "{a", ValueError),
        ("replicas", -1, ValueError),
        ("replicas", 1.5, TypeError),
    ],
)
def test_a_bad_store_option_is_refused_by_its_name(option, value, error):
    with pytest.raises(error, match=option):
        Store(Redis(), **{option: value})


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_synchronous_client_is_refused(make):
    with pytest.raises(TypeError, match=r"synchronous.*asynclock\.sync\."):
        make(synchronous.Redis(), "name")


def test_a_url_in_place_of_a_client_is_refused_without_repeating_it():
    with pytest.raises(TypeError, match="from_url") as caught:
        Lock("redis://:s3cret@localhost", "name")
    assert "s3cret" not in str(caught.value)


def test_the_class_of_a_client_is_refused_by_its_name():
    with pytest.raises(TypeError, match="not the class Redis"):
        Lock(Redis, "name")


@pytest.mark.parametrize(("kind", "advice"), [("RWLock", "read"), ("Election", "running")])
async def test_what_is_no_context_manager_says_what_to_enter(kind, advice):
    with pytest.raises(TypeError, match=advice):
        async with getattr(asynclock, kind)(Redis(), "name"):
            pytest.fail("ran without the lock")
    with (
        pytest.raises(TypeError, match=advice),
        getattr(sync, kind)(synchronous.Redis(), "name"),
    ):
        pytest.fail("ran without the lock")


def test_plain_with_is_refused():
    with (
        pytest.raises(TypeError, match=r"async with.*asynclock\.sync\.Lock"),
        Lock(Redis(), "name"),
    ):
        pytest.fail("ran without the lock")


def test_building_needs_no_loop_and_makes_no_connection(proxy):
    for make in MAKERS.values():
        make(proxy.client(), "name")
    assert proxy.accepted == 0


async def test_ttl_may_be_a_timedelta(server, key, lock):
    async with lock(ttl=timedelta(minutes=2)):
        assert 100 < server.admin.ttl(key) <= 120


async def test_odd_names_work_side_by_side_and_share_no_key(redis):
    store = Store(redis)
    locks = [Lock(store, name, ttl=LONG) for name in ODD_NAMES]
    holders, waiters = [], []
    for lock in locks:
        holders.append(await Lock(store, lock.name, ttl=LONG, wait=0).acquire())
        waiters += await line_up(lock)
    assert [snapshot.name async for snapshot in store.locks()] == sorted(ODD_NAMES)
    for holder, waiter in zip(holders, waiters, strict=True):
        assert not waiter.entered
        await holder.release()
        await waiter.leave()
    assert all(key.endswith(b"\0fence") or b"\0server" in key for key in await redis.keys())


async def test_prefixes_keep_equal_names_apart(server, redis):
    async with Lock(Store(redis, prefix="a:"), "x"), Lock(Store(redis, prefix="{b}"), "x", wait=0):
        assert server.admin.exists("a:x", "{b}x") == 2


@pytest.mark.parametrize(
    ("kind", "command"),
    [("list", "RPUSH"), ("set", "SADD"), ("hash", "HSET"), ("zset", "ZADD")],
)
async def test_a_key_of_another_type_is_named_and_left_untouched(
    server, redis, name, key, lock, kind, command
):
    server.admin.execute_command(command, key, 1, 2)
    before = await redis.dump(key)
    semaphore = Semaphore(redis, name, 2)
    for request in (lock().acquire, lock().locked, lock().revoke, semaphore.acquire):
        with pytest.raises(ValueError, match=rf"another type \({kind}\)"):
            await request()
    assert (await redis.dump(key), server.admin.ttl(key)) == (before, -1)
    assert server.admin.keys(f"*{name}*") == [key]


def test_a_mock_in_place_of_a_client_is_pointed_to_the_fake_store():
    with pytest.raises(TypeError, match=r"from_url.*asynclock\.testing\.FakeStore$"):
        Lock(AsyncMock(), "a")


def test_a_misspelt_option_is_shown_those_of_the_class_too():
    with pytest.raises(TypeError, match="options are candidate, ttl"):
        Election(Redis(), "e", candidat="x")
    with pytest.raises(TypeError, match="options are permits, ttl"):
        Semaphore(Redis(), "s", 2, permit=1)


async def test_extend_refuses_a_time(lock):
    async with lock() as lease:
        with pytest.raises(TypeError, match=r"takes no argument.*max_hold"):
            await lease.extend(30)


def test_extend_refuses_a_time_in_a_thread(server, name):
    lock = sync.Lock(synchronous.Redis.from_url(server.url), name)
    with lock as lease, pytest.raises(TypeError, match=r"takes no argument.*max_hold"):
        lease.extend(additional_time=30)


def test_an_on_lost_that_cannot_take_the_error_is_refused_at_once():
    with pytest.raises(TypeError, match=r"cannot be called as on_lost\(error\)"):
        sync.Lock(synchronous.Redis(), "name", on_lost=lambda: None)


def test_no_advice_names_an_option_that_the_class_lacks():
    with pytest.raises(TypeError, match="the options are candidate, ttl"):
        Election(Redis(), "name", blocking_timeout=1)


def test_a_name_in_place_of_the_client_is_told_the_order():
    with pytest.raises(TypeError, match="The client comes first"):
        Lock("order:42", Redis())


async def test_a_probe_refuses_a_ttl_that_a_lock_would(redis):
    store = Store(redis, restart_grace=5)
    for refused in lambda: Lock(store, "a", ttl=6).acquire(), lambda: store.ready(ttl=6):
        with pytest.raises(ValueError, match=r"ttl \(6 s\) must not exceed restart_grace \(5 s\)"):
            await refused()
