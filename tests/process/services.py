"""Applications for the servers and workers that test_services.py starts.

The variable FRAMEWORK says which of them `app` is, so that a process imports only that framework.
"""

import os
import sys
import threading
import time

from redis import Redis

from asynclock import sync

URL = os.environ["REDIS_URL"]
redis = Redis.from_url(URL)

# A server that forks after this import does so with the background thread running.
with sync.Lock(redis, "start-up", wait=60):
    redis.sadd("started", os.getpid())


def add_one(client=redis):
    with sync.Lock(client, "counter", ttl=90, wait=60):
        count = int(redis.get("count") or 0)
        time.sleep(0.001)
        redis.set("count", count + 1)
    return "done"


def _flask_app():
    from flask import Flask
    from flask_redis import FlaskRedis

    app = Flask(__name__)
    app.config["REDIS_URL"] = URL
    wrapper = FlaskRedis(app)
    app.get("/")(lambda: add_one(wrapper))
    return app


def _asgi_app():
    from starlette.applications import Starlette
    from starlette.responses import PlainTextResponse
    from starlette.routing import Route

    return Starlette(routes=[Route("/", lambda request: PlainTextResponse(add_one()))])


def _celery_app():
    from celery import Celery

    app = Celery(broker=URL)
    app.task(name="add_one")(add_one)
    return app


def _broker():
    import dramatiq
    from dramatiq.brokers.redis import RedisBroker
    from dramatiq.middleware import TimeLimit, TimeLimitExceeded

    broker = RedisBroker(url=URL, middleware=[TimeLimit()])
    dramatiq.actor(add_one, broker=broker)

    @dramatiq.actor(broker=broker, time_limit=1000)
    def add_one_in_time():
        try:
            add_one()
        except TimeLimitExceeded:
            redis.set("interrupted", 1)

    return broker


APPS = {"flask": _flask_app, "starlette": _asgi_app, "celery": _celery_app, "dramatiq": _broker}
app = APPS[os.environ["FRAMEWORK"]]()

# uWSGI forks without Python's hooks. If another thread is waiting for the interpreter's lock just
# then, the child waits for that thread for ever. So there the background thread has to end first.
if "uwsgi" in sys.modules:
    for thread in threading.enumerate():
        if thread.name == "asynclock":
            thread.join()
