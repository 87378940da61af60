"""@locked: names from arguments."""

import inspect
from types import SimpleNamespace

import httpx2
import pytest
from fastapi import FastAPI
from redis.asyncio import Redis

from asynclock import Lock, LockLost, LockTimeout, Store, locked
from tests.support.actors import interrupted


@pytest.fixture
def lock_keys(server):
    return lambda: [key for key in server.admin.keys("*") if "\0" not in key]


async def test_the_name_is_filled_from_positions_keywords_and_defaults(redis, lock_keys):
    @locked(redis, "{shop}:{order.id:03}:{items[0]}")
    async def ship(order, items, *, shop="main"):
        return lock_keys()

    order = SimpleNamespace(id=7)
    assert await ship(order, ["hat"]) == ["asynclock:main:007:hat"]
    assert await ship(items=["{x}"], order=order, shop="b") == ["asynclock:b:007:{x}"]
    assert lock_keys() == []


async def test_a_method_names_its_lock_from_self(redis, lock_keys):
    class Account:
        number = 5

        @locked(redis, "account:{self.number}")
        async def debit(self):
            return lock_keys()

    assert await Account().debit() == ["asynclock:account:5"]


async def test_options_reach_the_lock_and_other_names_are_free(redis):
    @locked(redis, "order:{order_id}", wait=0)
    async def ship(order_id):
        return order_id

    async with Lock(redis, "order:1"):
        with pytest.raises(LockTimeout, match="order:1"):
            await ship(1)
        assert await ship(2) == 2


async def test_a_loss_cancels_the_call(redis):
    @locked(redis, "job")
    async def job():
        await Lock(redis, "job").revoke()
        await interrupted()

    with pytest.raises(LockLost):
        await job()


async def test_an_argument_that_prints_as_its_address_is_refused(redis):
    @locked(redis, "order:{order}")
    async def ship(order):
        pytest.fail("ran under a name that no other call shares")

    with pytest.raises(TypeError, match="address"):
        await ship(object())


def test_the_signature_and_docstring_are_kept():
    async def ship(order_id: int, *, express: bool = False) -> str:
        """Ships it."""

    wrapper = locked(Redis(), "order:{order_id}")(ship)
    assert inspect.signature(wrapper) == inspect.signature(ship)
    assert inspect.iscoroutinefunction(wrapper)
    assert (wrapper.__name__, wrapper.__doc__) == ("ship", "Ships it.")


@pytest.mark.parametrize("name", ["{missing}", "{missing.id}", "{}", "{0}", "{order:{missing}}"])
def test_a_field_that_is_no_parameter_is_refused_at_decoration(name):
    async def ship(order): ...

    with pytest.raises(ValueError, match="no parameter"):
        locked(Redis(), name)(ship)


def plain(): ...


def generator():
    yield


async def async_generator():
    yield


@pytest.mark.parametrize("function", [plain, generator, async_generator])
def test_a_plain_function_or_a_generator_is_refused_at_decoration(function):
    with pytest.raises(TypeError, match="async def"):
        locked(Redis(), "name")(function)


def test_a_bad_option_is_refused_at_decoration():
    with pytest.raises(ValueError, match="ttl"):
        locked(Redis(), "name", ttl=0)


async def test_a_fastapi_route_keeps_its_parameters_and_runs_under_the_lock(redis, lock_keys):
    app = FastAPI()

    @app.post("/orders/{order_id}")
    @locked(redis, "order:{order_id}", wait=2)
    async def ship(order_id: int, express: bool = False):
        return {"held": lock_keys(), "express": express}

    async with httpx2.AsyncClient(
        transport=httpx2.ASGITransport(app), base_url="http://app"
    ) as web:
        response = await web.post("/orders/042?express=1")
        assert response.json() == {"held": ["asynclock:order:42"], "express": True}
        assert (await web.post("/orders/forty")).status_code == 422


async def test_the_client_may_be_a_function_that_is_called_at_each_use(server, redis):
    @locked(lambda: stores.pop(), "job")
    async def job():
        return server.admin.keys("?:job")

    stores = [Store(redis, prefix="b:"), Store(redis, prefix="a:")]
    assert [await job(), await job()] == [["a:job"], ["b:job"]]


def test_options_are_checked_before_a_late_client_exists():
    with pytest.raises(ValueError, match="ttl"):
        locked(pytest.fail, "job", ttl=0)
