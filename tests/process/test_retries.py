"""The background thread lasts as long as a release is still to be retried, and no longer."""

import asyncio
import time

from asynclock import Lock
from asynclock._core import timing
from tests.process.children import is_freed, running
from tests.support.actors import LONG

OUTAGE = 6  # far shorter than the ttl


def test_a_release_from_another_loop_is_retried_after_an_outage(proxy, name, leftovers):
    lease = asyncio.run(Lock(proxy.client(), name, ttl=LONG).acquire())
    proxy.refuse()
    asyncio.run(lease.release())
    time.sleep(timing.RELEASE_WAIT)
    assert leftovers()
    proxy.heal()
    assert is_freed(leftovers)


def test_a_threads_first_grant_whose_reply_was_lost_is_withdrawn_after_an_outage(
    server, proxy, name, key, leftovers
):
    program = """
    lock = sync.Lock(client, name, ttl=90, wait=0)
    lock.locked()
    pause("connected")
    try:
        lock.acquire()
    except LockError as error:
        pause(type(error).__name__)
    """
    with running(program, proxy.url, name) as child:
        assert child.hear() == "connected"
        proxy.refuse(cut=False)
        dropped = proxy.drop_reply(name.encode())
        child.go_on()
        dropped.result(10)
        assert child.hear() == "LockUnavailable"
        time.sleep(OUTAGE)
        assert server.admin.exists(key)
        proxy.heal()
        assert is_freed(leftovers)


def test_the_thread_ends_when_nothing_is_held_and_starts_again(server, name):
    program = """
    for _ in range(2):
        with sync.Lock(client, name):
            (thread,) = [each for each in threading.enumerate() if each.name == "asynclock"]
        thread.join(10)
        say(thread.is_alive())
    """
    with running(program, server.url, name) as child:
        assert [child.hear(), child.hear()] == ["False", "False"]
