"""Real uWSGI, uvicorn, Celery on eventlet, Dramatiq and Django share locks with this process."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path

import dramatiq
import httpx2
import pytest
from celery import Celery
from dramatiq.brokers.redis import RedisBroker

from asynclock import Lock
from tests.support.processes import python_path
from tests.support.waiting import eventually, queued
from verify.rig.servers import HOST, free_port

ROOT = Path(__file__).parents[2]
APP = "tests.process.services:app"
# Unless it is told to, uWSGI forks its workers without calling Python's hooks.
UWSGI = ["-c", "import pyuwsgi; pyuwsgi.run()", "--master", "--processes=2", "--need-app"]


@contextmanager
def service(server, *arguments, **environment):
    path = python_path(ROOT, ROOT / "docs/examples")
    environment |= {"REDIS_URL": server.url, "C_FORCE_ROOT": "1", "PYTHONPATH": path}
    options = {"env": os.environ | environment, "cwd": ROOT, "start_new_session": True}
    with subprocess.Popen([sys.executable, *arguments], **options) as child:
        try:
            yield child
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


@asynccontextmanager
async def browser(port):
    async def listening():
        with suppress(httpx2.TransportError):
            return await http.get("/missing")

    options = {"trust_env": False, "verify": False, "headers": {"Connection": "close"}}
    async with httpx2.AsyncClient(base_url=f"http://{HOST}:{port}", timeout=60, **options) as http:
        await eventually(listening, timeout=60)
        yield http


async def share_the_counter(redis, request, processes):
    """Requests queue behind us from that many processes, and then both sides add at once."""

    async def add():
        for _ in range(10):
            async with lock:
                count = int(await redis.get("count") or 0)
                await asyncio.sleep(0.001)
                await redis.set("count", count + 1)

    async def all_wait():
        waiters = (await lock.inspect()).waiters
        if len(waiters) >= 2 and len({waiter.pid for waiter in waiters}) == processes:
            return True
        if len(requests) < 60:
            requests.append(asyncio.ensure_future(request()))
        await asyncio.sleep(0.1)

    async def all_counted():
        return int(await redis.get("count")) == 10 + len(requests)

    lock, requests = Lock(redis, "counter", ttl=90), []
    async with lock:
        await eventually(all_wait, timeout=60)
        assert await redis.get("count") is None
    await asyncio.gather(add(), *requests)
    await eventually(all_counted)


async def serves_the_counter(redis, port):
    async def request():
        (await http.get("/")).raise_for_status()

    async with browser(port) as http:
        await share_the_counter(redis, request, processes=2)


@pytest.mark.parametrize("threads", ["--enable-threads", "--threads=4"])
async def test_flask_under_uwsgi(server, redis, threads):
    port = free_port()
    options = [threads, f"--http-socket={HOST}:{port}", f"--module={APP}"]
    with service(server, *UWSGI, *options, FRAMEWORK="flask"):
        await serves_the_counter(redis, port)
        assert await redis.scard("started") == 1


async def test_uvicorn_workers_take_a_lock_while_they_import(server, redis):
    async def both_started():
        return await redis.scard("started") == 2

    port = free_port()
    options = ["--workers=2", f"--port={port}", "--timeout-worker-healthcheck=60"]
    with service(server, "-m", "uvicorn", *options, APP, FRAMEWORK="starlette"):
        await eventually(both_started, timeout=60)
        await serves_the_counter(redis, port)


async def test_celery_on_eventlet(server, redis):
    async def request():
        celery.send_task("add_one")

    worker = ["worker", "-P", "eventlet", "-c", "3", "--without-mingle", "--without-gossip"]
    with (
        service(server, "-m", "celery", f"--app={APP}", *worker, FRAMEWORK="celery"),
        Celery(broker=server.url, set_as_current=False) as celery,
    ):
        await share_the_counter(redis, request, processes=1)


async def test_dramatiq_and_its_time_limit(server, redis):
    async def send(actor):
        broker.enqueue(dramatiq.Message("default", actor, (), {}, {}))

    async def nobody_waits():
        return not (await lock.inspect()).waiters

    broker, lock = (
        RedisBroker(host=HOST, port=server.port, middleware=[]),
        Lock(redis, "counter", ttl=90),
    )
    with (
        closing(broker.client),
        service(
            server, "-m", "dramatiq", APP, "--processes=2", "--threads=1", FRAMEWORK="dramatiq"
        ),
    ):
        await share_the_counter(redis, lambda: send("add_one"), processes=2)
        async with lock:
            await send("add_one_in_time")
            await queued(lock, 1)
            await eventually(lambda: redis.get("interrupted"))
            await eventually(nobody_waits)


@pytest.mark.parametrize("runner", ["gunicorn", "uwsgi"])
async def test_the_django_example_charges_once(server, redis, tmp_path, runner):
    port, app = free_port(), "django_app:application"
    gunicorn = [
        "-m",
        "gunicorn",
        "--workers=2",
        "--no-control-socket",
        f"--bind={HOST}:{port}",
        app,
    ]
    uwsgi = [*UWSGI, f"--http-socket={HOST}:{port}", f"--module={app}"]
    command = gunicorn if runner == "gunicorn" else uwsgi
    with service(server, *command, "--threads=4", DATABASE_FILE=str(tmp_path / "orders")):
        async with browser(port) as http:
            async with Lock(redis, "order:1"):
                payments = (http.post(f"/orders/{order}/pay") for order in (1, 2, 2, 2))
                busy, *paid = await asyncio.gather(*payments)
            assert busy.status_code == 409
            assert sorted(response.json()["charged"] for response in paid) == [False, False, True]
            server.kill()
            assert (await http.post("/orders/3/pay")).status_code == 503
