"""What the tests of restarts and failovers ask of every lease."""

import asyncio
import re

import pytest

from asynclock import Lock, LockUnavailable
from asynclock._core import timing
from tests.support.actors import LONG
from tests.support.observing import expires_at
from tests.support.steps import key_of
from tests.support.waiting import eventually


async def enters_after(lease, rival):
    """The rival gets in, and by then the lease is no longer trusted. Returns the rival's fence."""
    async with rival as successor:
        assert lease.remaining == 0, "two holders"
        return successor.fence


async def held_back(lock, reason):
    """Returns the seconds that the lock's error says are left."""
    with pytest.raises(LockUnavailable, match=reason) as caught:
        await lock.acquire()
    return float(re.search(r"grants resume in ([\d.]+) s", str(caught.value))[1])


async def is_short(redis, name="probe", window=timing.ADDRESS_WINDOW):
    """Whether a new lease is trusted only for the window of one that a replica lacks."""
    async with Lock(redis, name, ttl=LONG, wait=20) as lease:
        return lease.remaining <= window


async def renewed_on(server, *leases):
    """Return once each lease's key has been extended there. A short lease hides its renewals."""
    before = {lease: expires_at(server.admin, key_of(lease.name)) for lease in leases}

    def all_extended():
        for lease in leases:
            lease.check()
        return all(expires_at(server.admin, key_of(each.name)) > before[each] for each in leases)

    await eventually(all_extended)


async def outlasts(seconds, *leases):
    """Each lease stays valid for that long."""
    await asyncio.sleep(seconds)
    for lease in leases:
        lease.check()
