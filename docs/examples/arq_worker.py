"""arq jobs that run one at a time for each account, on any number of workers.

Run, in this folder: arq arq_worker.WorkerSettings
Try: python arq_worker.py
"""

import asyncio
import os

from arq import Retry, create_pool
from arq.connections import RedisSettings

from asynclock import FencedValue, Lock, LockTimeout, LockUnavailable


async def deposit(ctx, account, amount):
    redis = ctx["redis"]  # arq's own client
    balance = FencedValue(redis, f"example:balance:{account}")
    try:
        async with Lock(redis, f"account:{account}", wait=1, label=ctx["job_id"]) as lease:
            await balance.set(lease, int(await balance.get(lease) or 0) + amount)
    except (LockTimeout, LockUnavailable):
        # The body has not run. Give the worker's slot to another job, and come back.
        raise Retry(defer=ctx["job_try"]) from None


class WorkerSettings:
    functions = (deposit,)
    redis_settings = RedisSettings.from_dsn(os.environ.get("REDIS_URL", "redis://localhost"))
    max_tries = 20


async def enqueue():
    async with await create_pool(WorkerSettings.redis_settings) as queue:
        for _ in range(20):
            await queue.enqueue_job("deposit", "savings", 10)


if __name__ == "__main__":
    asyncio.run(enqueue())
