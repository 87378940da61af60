"""A stream that lost its lease with its reader never looks complete, and costs nothing if gone."""

import asyncio
import gc
import sys

import pytest

from asynclock import LockLost
from asynclock._core import timing
from tests.blocks.test_generators import chunks, pull
from tests.support.waiting import eventually

pytestmark = pytest.mark.shares_server


@pytest.fixture(autouse=True)
def short_cleanup(monkeypatch):
    monkeypatch.setattr(timing, "CLEANUP_TIME", 0.05)


async def fail_after_a_chunk(stream):
    async def read():
        await anext(stream)
        asyncio.current_task().cancel()

    await asyncio.wait([asyncio.create_task(read())])


async def test_a_reader_gets_the_loss_however_late_it_comes(lock, leftovers):
    stream = chunks(lock(), [])
    await fail_after_a_chunk(stream)
    await eventually(lambda: not leftovers())
    await asyncio.sleep(4 * timing.CLEANUP_TIME)
    with pytest.raises(LockLost, match="ended without leaving"):
        await pull(stream)


async def test_one_that_only_a_cycle_keeps_leaves_no_trace_function(lock, leftovers):
    tracer, cycle = sys.gettrace(), [chunks(lock(), [])]
    cycle.append(cycle)
    gc.disable()
    try:
        await fail_after_a_chunk(cycle[0])
        del cycle
        await eventually(lambda: not leftovers())
        await eventually(lambda: sys.gettrace() is tracer, timeout=5)
    finally:
        gc.enable()
        gc.collect()
