"""Workers that apply deposits, one at a time for each account. Start as many as you like."""

import asyncio
import os

from redis.asyncio import Redis

from asynclock import FencedValue, Lock


async def deposit(redis, account, amount):
    balance = FencedValue(redis, f"example:balance:{account}")
    async with Lock(redis, f"account:{account}") as lease:
        # Even a worker that was paused past its ttl cannot overwrite a newer balance.
        total = int(await balance.get(lease) or 0) + amount
        await balance.set(lease, total)
    print(f"{account}: {total}")


async def main():
    async with Redis.from_url(os.environ.get("REDIS_URL", "redis://localhost")) as redis:
        await asyncio.gather(*(deposit(redis, "savings", 10) for _ in range(20)))


asyncio.run(main())
