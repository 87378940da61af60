"""A request takes the lock and answers at once, and a worker finishes the job under it.

Try: python hand_over.py request, twice, and then python hand_over.py worker
"""

import asyncio
import json
import os
import sys

from redis.asyncio import Redis

from asynclock import Lock, LockLost, LockTimeout


async def request(redis, account=42):
    try:
        async with Lock(redis, f"export:{account}", wait=0) as lease:
            ticket = await lease.detach(ttl=300)  # how long the job may wait for a worker
    except LockTimeout:
        print("busy")
        return
    await redis.rpush("example:exports", json.dumps({"account": account, "ticket": ticket}))
    print("accepted")


async def worker(redis):
    while job := json.loads(await redis.lpop("example:exports") or "null"):
        try:
            lease = await Lock(redis, f"export:{job['account']}").resume(job["ticket"])
        except LockLost:  # the job came twice or too late, or the lock was revoked
            print("dropped")
            continue
        async with lease:
            print("exported")


async def main(role):
    async with Redis.from_url(os.environ.get("REDIS_URL", "redis://localhost")) as redis:
        await role(redis)


asyncio.run(main(worker if sys.argv[1:] == ["worker"] else request))
