"""An application's log filter that raises does not disturb the guard or the renewals."""

import asyncio
import logging
from contextvars import ContextVar

import pytest

from asynclock import Lock, LockLost
from tests.support.actors import interrupted
from tests.support.waiting import eventually


@pytest.fixture
def request_id_in_logs():
    """A common filter. It raises outside a request, and so in the library's own tasks."""
    request_id = ContextVar("request_id")

    def add_request_id(record):
        record.request_id = request_id.get()
        return True

    handler = logging.StreamHandler()
    handler.addFilter(add_request_id)
    logging.getLogger("asynclock").addHandler(handler)
    yield request_id
    logging.getLogger("asynclock").removeHandler(handler)


async def test_a_log_filter_that_raises_does_not_keep_a_lost_block_running(
    redis, name, request_id_in_logs
):
    request_id_in_logs.set("17")
    with pytest.raises(LockLost):
        async with Lock(redis, name, max_hold=1):
            await interrupted()


async def test_a_log_filter_that_raises_does_not_stop_the_renewal_of_other_locks(
    redis, name, request_id_in_logs
):
    request_id_in_logs.set("17")
    other = await Lock(redis, f"other {name}", ttl=3).acquire()
    lost = await Lock(redis, name, max_hold=1).acquire()
    await eventually(lambda: not lost.remaining)
    await asyncio.sleep(3)  # a whole ttl
    other.check()
    await other.release()
