"""The shop that flash_sale.py runs: one sale, with and without the lock."""

import os
from contextlib import asynccontextmanager

from fastapi import FastAPI
from redis.asyncio import BlockingConnectionPool, Redis

from asynclock import Lock
from asynclock.web import setup_starlette

redis = Redis.from_pool(BlockingConnectionPool.from_url(os.environ["REDIS_URL"], max_connections=8))


@asynccontextmanager
async def lifespan(app):
    async with redis:
        await redis.incr("workers")
        yield


app = FastAPI(lifespan=lifespan)
setup_starlette(app)


@app.post("/without-lock")
async def sell():
    stock = int(await redis.get("stock"))
    if stock > 0:
        await redis.set("stock", stock - 1)  # whoever read in between sells the same item
    return {"sold": stock > 0, "worker": os.getpid()}


@app.post("/with-lock")
async def sell_under_lock():
    async with Lock(redis, "stock", wait=30):
        return await sell()
