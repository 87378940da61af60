"""A Celery task that is skipped while an earlier run of it goes on, on any worker.

Run, in this folder: celery -A celery_tasks worker
Try: celery -A celery_tasks call celery_tasks.import_feed
"""

import os

from celery import Celery
from redis import Redis

from asynclock import LockTimeout, sync

url = os.environ.get("REDIS_URL", "redis://localhost")
app = Celery(broker=url, backend=url)
redis = Redis.from_url(url)


@app.task
def import_feed():
    try:
        with sync.Lock(redis, "import-feed", wait=0) as lease:
            for _ in range(30):  # a slow source, which may take half a minute to answer
                lease.check()  # nothing interrupts a thread, so look between steps
                if redis.blpop(["example:feed"], timeout=1):
                    return "imported"
            return "empty"
    except LockTimeout:
        return "skipped"
