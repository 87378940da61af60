"""What only FastAPI has: dependencies, synchronous handlers and exception handlers."""

import asyncio
import time
from typing import Annotated

import pytest
from fastapi import Depends, FastAPI
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import Response

from asynclock import Lease, Lock, LockTimeout
from asynclock.web import setup_starlette
from tests.integrations.serving import on_uvicorn
from tests.support.waiting import eventually


@pytest.fixture(params=["bare", "behind-BaseHTTPMiddleware"])
def app(request):
    app = FastAPI()
    setup_starlette(app)
    if request.param != "bare":
        app.add_middleware(BaseHTTPMiddleware, dispatch=lambda request, next_: next_(request))
    return app


@pytest.fixture
def try_lock(redis, name):
    return Lock(redis, name, wait=0)


@pytest.fixture
def held(try_lock):
    async def dependency():
        async with try_lock as lease:
            yield lease

    return dependency


async def test_a_busy_lock_in_a_dependency_is_409(app, try_lock, held):
    app.get("/", dependencies=[Depends(held)])(lambda: None)
    async with on_uvicorn(app) as client, try_lock:
        assert (await client.get("/")).status_code == 409


@pytest.mark.parametrize("scope", ["function", "request"])
async def test_a_loss_in_a_yield_dependency_cancels_the_handler(app, try_lock, held, scope):
    @app.get("/", dependencies=[Depends(held, scope=scope)])
    async def handler():
        await try_lock.revoke()
        await asyncio.Event().wait()

    async with on_uvicorn(app) as client:
        response = await client.get("/")
    assert (response.status_code, response.json()["error"]) == (503, "lock_lost")
    assert "Retry-After" not in response.headers
    assert not await try_lock.locked()


@pytest.mark.parametrize(("scope", "status"), [("function", 503), ("request", 200)])
async def test_a_loss_first_seen_at_release_needs_function_scope_to_reach_the_client(
    app, redis, name, held, scope, status, caplog
):
    @app.get("/", dependencies=[Depends(held, scope=scope)])
    async def handler():
        await redis.delete(f"asynclock:{name}")

    async with on_uvicorn(app) as client:
        assert (await client.get("/")).status_code == status
        await eventually(lambda: "was lost" in caplog.text)


async def test_a_synchronous_handler_stops_at_lease_check(app, try_lock, held):
    stopped = []

    @app.get("/")
    def handler(lease: Annotated[Lease, Depends(held, scope="function")]):
        loop.call_soon_threadsafe(inside.set)
        try:
            for _ in range(2000):
                lease.check()
                time.sleep(0.01)
        except Exception as error:
            stopped.append(type(error).__name__)
            raise

    loop, inside = asyncio.get_running_loop(), asyncio.Event()
    async with on_uvicorn(app) as client:
        request = asyncio.create_task(client.get("/"))
        await inside.wait()
        await try_lock.revoke()
        assert (await request).status_code == 503
        assert await eventually(lambda: stopped) == ["LockLost"]


async def test_the_applications_own_exception_handler_comes_first(app, try_lock, held):
    app.add_exception_handler(LockTimeout, lambda request, error: Response(status_code=423))
    app.get("/", dependencies=[Depends(held)])(lambda: None)
    async with on_uvicorn(app) as client, try_lock:
        assert (await client.get("/")).status_code == 423
