"""Locks in FastAPI: in a handler, as a decorator and as a dependency.

Run: uvicorn --app-dir docs/examples fastapi_app:app
Try: curl -X POST localhost:8000/orders/42/pay
"""

import os
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI
from redis.asyncio import Redis

from asynclock import FencedValue, Lease, Lock, locked
from asynclock.web import setup_starlette

redis = Redis.from_url(os.environ.get("REDIS_URL", "redis://localhost"))


@asynccontextmanager
async def lifespan(app):
    async with redis:
        yield


app = FastAPI(lifespan=lifespan)
setup_starlette(app)


@app.post("/orders/{order_id}/pay")
async def pay(order_id: int):
    async with Lock(redis, f"order:{order_id}", wait=2):
        if await redis.exists(f"paid:{order_id}"):
            return {"charged": False}
        await redis.set(f"paid:{order_id}", 1)
        return {"charged": True}


@app.post("/orders/{order_id}/refund")
@locked(redis, "order:{order_id}", wait=2)
async def refund(order_id: int):
    return {"refunded": bool(await redis.delete(f"paid:{order_id}"))}


async def lock_order(order_id: int):
    async with Lock(redis, f"order:{order_id}", wait=2) as lease:
        yield lease


# scope="function" ends the block before the response is sent, so that any loss becomes a 503.
@app.post("/orders/{order_id}/items")
async def add_item(order_id: int, lease: Annotated[Lease, Depends(lock_order, scope="function")]):
    items = FencedValue(redis, f"items:{order_id}")
    count = int(await items.get(lease) or 0) + 1
    await items.set(lease, count)
    return {"items": count}
