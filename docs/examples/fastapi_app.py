"""Locks in FastAPI: in a handler, as a decorator and as a dependency, and one leader for a job.

Run: uvicorn --app-dir docs/examples fastapi_app:app
Try: curl -X POST localhost:8000/orders/42/pay
"""

import asyncio
import os
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI
from redis.asyncio import Redis

from asynclock import Election, FencedValue, Lease, Lock, Store, locked
from asynclock.web import setup_starlette


async def send_reminders(lease):
    """Runs in one process of the service, and is cancelled when that one stops leading."""
    while True:
        await app.state.redis.incr("reminders")
        await asyncio.sleep(60)


@asynccontextmanager
async def lifespan(app):
    url = os.environ.get("REDIS_URL", "redis://localhost")
    async with Redis.from_url(url) as redis, Store(redis) as store:
        app.state.redis, app.state.store = redis, store
        async with Election(store, "reminders").running(send_reminders) as app.state.election:
            yield


app = FastAPI(lifespan=lifespan)
setup_starlette(app)


@app.get("/ready")
async def ready():
    await app.state.store.ready()  # a 503 while no lock could be granted
    return {"leader": app.state.election.is_leader}


@app.post("/orders/{order_id}/pay")
async def pay(order_id: int):
    redis = app.state.redis
    async with Lock(app.state.store, f"order:{order_id}", wait=2):
        if await redis.exists(f"paid:{order_id}"):
            return {"charged": False}
        await redis.set(f"paid:{order_id}", 1)
        return {"charged": True}


@app.post("/orders/{order_id}/refund")
@locked(lambda: app.state.store, "order:{order_id}", wait=2)  # there is no store yet at import
async def refund(order_id: int):
    return {"refunded": bool(await app.state.redis.delete(f"paid:{order_id}"))}


async def lock_order(order_id: int):
    async with Lock(app.state.store, f"order:{order_id}", wait=2) as lease:
        yield lease


# scope="function" ends the block before the response is sent, so that any loss becomes a 503.
@app.post("/orders/{order_id}/items")
async def add_item(order_id: int, lease: Annotated[Lease, Depends(lock_order, scope="function")]):
    items = FencedValue(app.state.redis, f"items:{order_id}")
    count = int(await items.get(lease) or 0) + 1
    await items.set(lease, count)
    return {"items": count}
