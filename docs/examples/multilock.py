"""Transfers in opposite directions hold both accounts, and cannot deadlock."""

import asyncio
import os

from redis.asyncio import Redis

from asynclock import MultiLock


async def transfer(redis, source, target, amount):
    async with MultiLock(redis, [f"account:{source}", f"account:{target}"]):
        had, got = map(int, await redis.hmget("example:balances", source, target))
        await redis.hset("example:balances", mapping={source: had - amount, target: got + amount})


async def main():
    async with Redis.from_url(os.environ.get("REDIS_URL", "redis://localhost")) as redis:
        await redis.hset("example:balances", mapping={"cash": 100, "savings": 100})
        await asyncio.gather(
            transfer(redis, "cash", "savings", 30), transfer(redis, "savings", "cash", 5)
        )
        print(*map(int, await redis.hmget("example:balances", "cash", "savings")))


asyncio.run(main())
