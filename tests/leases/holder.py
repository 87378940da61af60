"""A process that takes a lock: `holder.py URL NAME KIND OPTIONS`.

It reports each step as a line with the time on the monotonic clock, which processes share. In
the block, a line of input makes it call `time.sleep` for that many seconds and then leave.
"""

import asyncio
import json
import sys
import time

from redis.asyncio import Redis

from asynclock import Lock, LockLost, RWLock, Semaphore

KINDS = {
    "lock": Lock,
    "permit": lambda redis, name, **options: Semaphore(redis, name, 1, **options),
    "read": lambda redis, name, **options: RWLock(redis, name, **options).read(),
}


def report(step):
    print(step, time.monotonic(), flush=True)


async def main(url, name, kind, options):
    lock = KINDS[kind](Redis.from_url(url), name, **json.loads(options))
    await lock.locked()
    report("asking")
    try:
        async with lock:
            report("holding")
            time.sleep(float(await asyncio.to_thread(input)))
            report("awake")
    except LockLost:
        report("lost")
    else:
        report("left")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
