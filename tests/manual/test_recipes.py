"""The programs of docs/recipes.md, on the real queues and the real database that they are for."""

import asyncio
import json
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from psycopg.errors import IdleInTransactionSessionTimeout, QueryCanceled
from sqlalchemy import text
from sqlalchemy.exc import NoResultFound, OperationalError
from sqlalchemy.ext.asyncio import create_async_engine

from asynclock import Lock
from tests.manual.test_packaging import ROOT, python
from tests.matrix import supplies
from tests.support.postgres import postgres
from tests.support.processes import python_path
from tests.support.waiting import eventually
from verify.rig.servers import until

EXAMPLES = ROOT / "docs/examples"


def test_celery_skips_a_task_only_while_it_runs(server, environment, start):
    celery = ["-m", "celery", "-A", "celery_tasks"]

    def call():
        done = python(*celery, "call", "celery_tasks.import_feed", cwd=EXAMPLES, env=environment)
        return f"celery-task-meta-{done.stdout.strip()}"

    def result(key):
        return json.loads(until(lambda: server.admin.get(key)))["result"]

    start(*celery, "worker", "--concurrency=2", "--without-mingle", "--without-gossip")
    first = call()
    until(lambda: server.admin.exists("asynclock:import-feed"), timeout=60)
    assert result(call()) == "skipped"
    assert not server.admin.exists(first)
    server.admin.rpush("example:feed", "for the first run", "for the next")
    assert result(first) == "imported"
    assert result(call()) == "imported"


@pytest.fixture
def arq(environment):
    """Puts arq, and the old redis-py that it demands, before this environment's own packages."""
    pins = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["arq"]

    def install(folder):
        supplies.run(
            sys.executable, *supplies.PIP, "--no-warn-conflicts", "--target", folder, *pins
        )

    folder = supplies.made(Path(sys.prefix, "arq"), pins, install)
    environment["PYTHONPATH"] = python_path(folder, ROOT)
    assert (
        python("-c", "import redis; print(redis.__version__)", env=environment).stdout[:2] == "5."
    )


async def test_arq_jobs_retry_a_busy_lock_and_lose_no_deposit(server, redis, arq, run, start):
    def has_retried():
        tries = map(server.admin.get, server.admin.keys("arq:retry:*"))
        return any(int(each) > 1 for each in tries)

    run("arq_worker.py")
    async with Lock(redis, "account:savings"):
        workers = [start("-m", "arq", "arq_worker.WorkerSettings", "--burst") for _ in range(2)]
        await eventually(has_retried, timeout=60)
        assert not await redis.exists("example:balance:savings")
    await eventually(lambda: not any(worker.running for worker in workers), timeout=60)
    assert [worker.process.returncode for worker in workers] == [0, 0]
    assert await redis.hget("example:balance:savings", "value") == b"200"


def test_calls_keep_to_five_a_second(run):
    times = [float(line.split()[0]) for line in run("rate_limit.py")]
    assert len(times) == 12
    assert [time for number, time in enumerate(times) if time < number // 5] == []


def test_a_lock_passes_from_a_request_to_one_worker(server, run):
    assert run("hand_over.py", "request") == ["accepted"]
    assert run("hand_over.py", "request") == ["busy"]
    server.admin.rpush("example:exports", server.admin.lindex("example:exports", 0))
    assert run("hand_over.py", "worker") == ["exported", "dropped"]
    assert run("hand_over.py", "request") == ["accepted"]


@pytest.fixture(scope="module")
def database_url():
    with postgres() as url:
        yield url


@pytest.fixture(scope="module")
def recipe():
    return runpy.run_path(EXAMPLES / "postgres_fence.py")


@pytest.fixture
async def engine(database_url, environment, recipe):
    """A database with ten of tea."""
    environment["DATABASE_URL"] = database_url
    engine = create_async_engine(database_url)
    await recipe["stock_up"](engine, "tea", 10)
    yield engine
    await engine.dispose()


async def ask(engine, query):
    async with engine.connect() as connection:
        return await connection.scalar(text(query))


async def test_postgres_refuses_a_late_write(engine, run):
    refusal, left = run("postgres_fence.py")
    assert "has seen a newer fence" in refusal
    assert left == "9 left"
    assert await ask(engine, "SELECT quantity FROM example_stock") == 9


async def test_a_missing_row_is_not_taken_for_a_lost_lease(engine, recipe, redis):
    async with Lock(redis, "stock:coffee") as lease:
        with pytest.raises(NoResultFound):
            await recipe["fenced"](engine, lease, "coffee").__aenter__()


PAUSED_HOLDER = """
import asyncio, os, sys
from postgres_fence import *

async def hold():
    TIMEOUTS.update(argument.split("=") for argument in sys.argv[1:])
    engine = create_async_engine(os.environ["DATABASE_URL"])
    lease = await Lock(Redis.from_url(os.environ["REDIS_URL"]), "stock:tea", ttl=1).acquire()
    try:
        async with fenced(engine, lease, "tea") as tea:
            tea.quantity = 0
            print("inside", flush=True)
            input()
    except Exception as error:
        print(type(error.orig).__name__, flush=True)

asyncio.run(hold())
"""


@pytest.fixture
def pause_a_holder(engine, start):
    """Stops a holder's process in mid-transaction. The arguments replace its timeouts."""

    def pause(*timeouts):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        holder = start("-c", PAUSED_HOLDER, *timeouts, **pipes)
        assert holder.process.stdout.readline() == "inside\n"
        holder.freeze()
        return holder

    return pause


async def sell_one(redis, engine, recipe):
    async with Lock(redis, "stock:tea") as lease, recipe["fenced"](engine, lease, "tea") as tea:
        tea.quantity -= 1


async def test_a_paused_transaction_ends_and_the_next_holder_goes_on(
    redis, engine, recipe, pause_a_holder
):
    holder = pause_a_holder()
    selling = asyncio.create_task(sell_one(redis, engine, recipe))
    await eventually(lambda: ask(engine, "SELECT count(*) FROM pg_locks WHERE NOT granted"))
    await selling
    holder.thaw()
    assert holder.process.communicate("\n")[0].strip() == IdleInTransactionSessionTimeout.__name__
    assert await ask(engine, "SELECT quantity FROM example_stock") == 9


async def test_a_transaction_that_never_ends_fails_the_next_holder_in_time(
    redis, engine, recipe, pause_a_holder, monkeypatch
):
    pause_a_holder("idle_in_transaction_session_timeout=0")
    monkeypatch.setitem(recipe["TIMEOUTS"], "statement_timeout", "1s")
    with pytest.raises(OperationalError) as failure:
        await sell_one(redis, engine, recipe)
    assert isinstance(failure.value.orig, QueryCanceled)
    assert not await Lock(redis, "stock:tea").locked()
