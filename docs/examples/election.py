"""One candidate leads at a time. When its work ends or it dies, the next takes over."""

import asyncio
import os

from redis.asyncio import Redis

from asynclock import Election


async def stand(redis, candidate):
    election = Election(redis, "scheduler", candidate=candidate)

    async def lead(lease):  # cancelled on a loss, and called again after the next win
        print("start", await election.leader())
        await asyncio.sleep(0.1)
        print("end", candidate)

    await election.run(lead)


async def main():
    async with Redis.from_url(os.environ.get("REDIS_URL", "redis://localhost")) as redis:
        await asyncio.gather(stand(redis, "east"), stand(redis, "west"))


asyncio.run(main())
