"""Steps that the tests of servers and their faults share.

Their clients only lend an address to the locks and open no connection, so none needs closing.
"""

import asyncio
from time import monotonic

import pytest

from asynclock import Lock, LockLost, RWLock, Semaphore, Store
from tests.support.waiting import eventually, queued

WITHOUT_INFO = "user app on >secret ~* &* +@all -@dangerous\n"
APP = {"username": "app", "password": "secret"}


def key_of(name):
    return f"asynclock:{name}"


def run_clock_ahead(server):
    """Leave the fences that the server has issued as a clock a century ahead would have."""
    (key,) = server.admin.keys("asynclock:*\0fence")
    return server.admin.incrby(key, 100 * 365 * 86400 * 10**6)


async def renewed(ttl, *leases):
    """Return once a renewal sent after this call has counted for each lease. Raises at a loss."""
    beyond = monotonic() + 0.9 * ttl

    def all_renewed():
        for lease in leases:
            lease.check()
        return all(monotonic() + lease.remaining > beyond for lease in leases)

    await eventually(all_renewed, timeout=ttl + 1)


async def lost(lease):
    """Wait for the loss of a lease, and return its message."""
    async with asyncio.timeout(20):
        await lease.wait_lost()
    with pytest.raises(LockLost) as caught:
        await lease.release()
    return str(caught.value)


async def stays_covered(lease, server, seconds):
    """For that long, the lease is never trusted beyond the life of its key on `server`."""
    until = monotonic() + seconds
    while monotonic() < until:
        life = server.admin.pttl(key_of(lease.name)) / 1000
        assert 0 < lease.remaining <= life
        await asyncio.sleep(0.02)


async def join_queue(lock, place=1):
    waiter = asyncio.create_task(lock.acquire())
    await queued(lock, place)
    return waiter


class Crowd:
    """A Lock, a Semaphore and an RWLock in one Cluster slot, each full and with two waiters."""

    names = ("{shop}lock", "{shop}semaphore", "{shop}rw")
    key = key_of(names[0])

    def __init__(self, client, ttl, waiter_ttl=None):
        self.ttl = ttl
        self._holding = self._locks(Store(client), ttl=ttl, wait=20)
        self._waiting = self._locks(Store(client), ttl=waiter_ttl or ttl, wait=90)

    def _locks(self, store, **options):
        lock, semaphore, rw = self.names
        return (
            Lock(store, lock, **options),
            Semaphore(store, semaphore, 2, **options),
            RWLock(store, rw, **options),
        )

    async def gather(self):
        lock, semaphore, rw = self._holding
        self.leases = [
            await each.acquire() for each in (lock, semaphore, semaphore, rw.read(), rw.read())
        ]
        lock, semaphore, rw = self._waiting
        self.first = [await join_queue(each) for each in (lock, semaphore, rw.write())]
        self.second = [await join_queue(each, 2) for each in (lock, semaphore, rw.read())]
        return self

    async def holds_on(self):
        await renewed(self.ttl, *self.leases)
        assert not any(waiter.done() for waiter in self.first + self.second)

    async def takes_turns(self):
        """The holders leave, and the waiters enter in their order, with growing fences."""
        mutex, permit, other_permit, *readers = self.leases
        for lease in (mutex, permit, *readers):
            await lease.release()
        leases = self.leases
        for turn, later in ((self.first, self.second), (self.second, [])):
            newest = max(lease.fence for lease in leases)
            leases = await asyncio.wait_for(asyncio.gather(*turn), 40)
            assert all(lease.fence > newest for lease in leases)
            assert not any(waiter.done() for waiter in later)
            for lease in leases:
                await lease.release()
        await other_permit.release()
