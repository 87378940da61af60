"""A Flask application and a Celery application, for servers that the tests start."""

import os
import time

from celery import Celery
from flask import Flask
from redis import Redis

from asynclock import sync

URL = os.environ["REDIS_URL"]
redis = Redis.from_url(URL)
lock = sync.Lock(redis, "counter", ttl=90, reentrant=True)

with sync.Lock(redis, "start-up"):  # so the workers are forked with the background thread running
    pass


def add_one():
    with lock:
        count = int(redis.get("count") or 0)
        time.sleep(0.001)
        redis.set("count", count + 1)
    redis.sadd("workers", os.getpid())
    return "done"


web = Flask(__name__)
web.get("/")(add_one)

queue = Celery(broker=URL, backend=URL)
queue.task(name="add_one")(add_one)


@queue.task(name="wait", soft_time_limit=1)
def wait():
    add_one()


@queue.task(name="try_once")
def try_once():
    sync.Lock(redis, "counter", wait=0).acquire()
