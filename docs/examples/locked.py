"""A lock named from a function's arguments: calls for one order take turns, others do not wait."""

import asyncio
import os

from redis.asyncio import Redis

from asynclock import locked

redis = Redis.from_url(os.environ.get("REDIS_URL", "redis://localhost"))


@locked(redis, "order:{order_id}", wait=5)
async def ship(order_id):
    print("start", order_id)
    await asyncio.sleep(0.1)
    print("end", order_id)


async def main():
    async with redis:
        await asyncio.gather(ship(1), ship(1), ship(2))


asyncio.run(main())
