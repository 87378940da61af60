import asyncio
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import accumulate

import httpx2
import pytest

from asynclock import Lock
from tests.integrations.serving import client_for
from tests.manual.test_packaging import ROOT, python
from tests.support.processes import Child
from tests.support.waiting import eventually
from verify.rig.servers import free_port

EXAMPLES = ROOT / "docs/examples"


def most_at_once(lines):
    return max(accumulate(1 if line.startswith("start") else -1 for line in lines))


def test_workers_lose_no_deposit(run):
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(run, ["worker.py"] * 2)
    assert {*first, *second} == {f"savings: {total}" for total in range(10, 401, 10)}


def test_the_semaphore_admits_three(run):
    lines = run("semaphore.py")
    assert (len(lines), most_at_once(lines)) == (18, 3)


def test_readers_share_and_the_writer_is_alone(run):
    lines = run("rwlock.py")
    assert lines == [*["start report"] * 2, *["end report"] * 2, "start import", "end import"]


def test_opposite_transfers_both_count(run):
    assert run("multilock.py") == ["75 125"]


def test_candidates_lead_in_turn(run):
    assert run("election.py") == ["start east", "end east", "start west", "end west"]


def test_the_next_candidate_takes_over_from_a_leader_that_hangs_and_not_before(run):
    turns = [f"east finished turn {turn}" for turn in range(4)]
    assert run("hung_leader.py") == ["east leads", *turns, "west leads"]


def test_workers_share_the_shards(run):
    assert run("shards.py") == ["[64]", "[32, 32]", "[22, 21, 21]"]


def test_locked_calls_take_turns_by_argument(run):
    lines = run("locked.py")
    assert [line for line in lines if line.endswith("1")] == ["start 1", "end 1"] * 2
    assert most_at_once(lines) == 2


@asynccontextmanager
async def serving(environment, port, *arguments):
    async def answers():
        assert child.running
        with suppress(httpx2.ConnectError):
            return await client.get("/")

    command = [sys.executable, *arguments]
    options = {"cwd": EXAMPLES, "env": {**environment, "PORT": str(port)}}
    child = Child(command, stdout=subprocess.DEVNULL, **options)
    try:
        async with client_for(port) as client:
            await eventually(answers, timeout=60)
            yield client
    finally:
        child.stop()


async def check_payments(client, redis):
    async with Lock(redis, "order:1"):
        busy, *paid = await asyncio.gather(
            *(client.post(f"/orders/{order}/pay") for order in (1, 2, 2, 2))
        )
    assert busy.status_code == 409
    assert sorted(response.json()["charged"] for response in paid) == [False, False, True]


async def test_the_fastapi_example_charges_once(environment, redis):
    port = free_port()
    async with serving(
        environment, port, "-m", "uvicorn", "fastapi_app:app", f"--port={port}"
    ) as c:
        await check_payments(c, redis)
        refunds = await asyncio.gather(*(c.post("/orders/2/refund") for _ in range(2)))
        assert sorted(response.json()["refunded"] for response in refunds) == [False, True]
        items = await asyncio.gather(*(c.post("/orders/2/items") for _ in range(3)))
        assert sorted(response.json()["items"] for response in items) == [1, 2, 3]


async def test_the_fastapi_example_has_one_leader_and_is_ready_only_with_redis(environment, server):
    def replica():
        port = free_port()
        return serving(environment, port, "-m", "uvicorn", "fastapi_app:app", f"--port={port}")

    async def leads(client):
        return (await client.get("/ready")).json()["leader"]

    async with AsyncExitStack() as later:
        async with replica() as first:
            await eventually(lambda: leads(first))
            second = await later.enter_async_context(replica())
            assert (await leads(first), await leads(second)) == (True, False)
            assert server.admin.get("reminders") == "1"
        await eventually(lambda: leads(second))
        await eventually(lambda: server.admin.get("reminders") == "2")
        server.kill()
        assert (await second.get("/ready")).status_code == 503


async def test_the_aiohttp_example_charges_once(environment, redis):
    async with serving(environment, free_port(), "aiohttp_app.py") as client:
        await check_payments(client, redis)


@pytest.mark.parametrize("backend", ["redis-server", "embedded fakeredis"])
def test_the_demo_oversells_only_without_the_lock(backend, tmp_path):
    path = os.environ["PATH"] if backend == "redis-server" else tmp_path
    small = ["--buyers=150", "--stock=20", "--workers=2"]
    result = python(EXAMPLES / "flash_sale.py", *small, env={**os.environ, "PATH": path})
    assert result.stdout.startswith(f"Redis: {backend}")
    assert re.search(r"without-lock: .* OVERSOLD", result.stdout)
    assert re.search(r"with-lock: +20 sold, +0 left in stock, correct", result.stdout)
    assert "Traceback" not in result.stderr


@pytest.mark.plain_start  # pytest must be the first to import its plugins.
def test_the_tests_in_the_testing_guide_pass(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.DOTALL)
    (tmp_path / "test_guide.py").write_text("\n\n".join(blocks))
    options = ["-c", ROOT / "pyproject.toml", "-p", "no:cacheprovider", "test_guide.py"]
    assert "3 passed" in python("-m", "pytest", *options, cwd=tmp_path).stdout
