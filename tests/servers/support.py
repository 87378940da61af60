"""What the tests of restarts and failovers ask of every lease."""

import asyncio
import itertools
import re
from contextlib import suppress
from time import monotonic

import pytest

from asynclock import Lock, LockLost, LockTimeout, LockUnavailable, Store
from tests.support.actors import cycle
from tests.support.observing import expires_at
from tests.support.steps import key_of
from tests.support.waiting import eventually
from verify.rig.past import skip_first_pause
from verify.rig.proxy import Proxy
from verify.rig.servers import Server
from verify.rig.topologies import slot_of

TTL = 10  # the default
SHORT = 5  # the longest ttl that has the shortest pause
PATIENT = 40  # a wait that outlasts every pause here

_processes = itertools.count()


def pause_for(ttl):
    """The longest pause that a new primary may cost."""
    return max(ttl, 5) + 2


def own(site, **options):
    """A client as another process would have. Its name keeps it from sharing any connection."""
    return site.client(client_name=f"process-{next(_processes)}", **options)


def unpaused(site, **options):
    """A store of its own that skips the pauses, for where they are not what is tested."""
    return Store(own(site, **options), restart_grace=0)


def remote_server(stack, *args, **options):
    """A new server, and an address that makes it look remote."""
    server = stack.enter_context(Server(*args, **options))
    return server, stack.enter_context(Proxy(server.port))


async def used_server(stack, *args, user=None, **options):
    """As `remote_server`, but its first pause is long over. `user` is who has used it."""
    server, address = remote_server(stack, *args, **options)
    await skip_first_pause(server, **user or {})
    return server, address


async def used(stack, topology):
    """Start a topology whose first pause is long over."""
    await skip_first_pause(stack.enter_context(topology))
    return topology


async def enters_after(lease, rival):
    """The rival gets in, and by then the lease is no longer trusted."""
    async with rival as successor:
        assert lease.remaining == 0, "two holders"
        assert successor.fence > lease.fence


async def stays_alone(lease, rival):
    """The holder keeps its lock for all of the rival's `wait`, and the rival is next."""
    with pytest.raises(LockTimeout):
        async with rival:
            assert lease.remaining == 0, "two holders"
            lease.check()  # raises, and says why it was lost
    await lease.release()
    assert await cycle(rival) > lease.fence


async def never_shared(lease, rival):
    """Where a lease may be kept or lost: either the rival follows it, or it keeps the rival out."""
    try:
        await enters_after(lease, rival)
    except LockTimeout:
        with suppress(LockLost):  # its record may have outlived it
            await lease.release()
        assert await cycle(rival) > lease.fence


def seconds_left(error):
    found = re.search(r"grants resume in ([\d.]+) s", str(error))
    return found and float(found[1])


async def held_back(store, ttl=TTL):
    """The error with which the store refuses to grant now. It must say how long is left."""
    with pytest.raises(LockUnavailable) as caught:
        await store.ready(ttl=ttl)
    assert seconds_left(caught.value), caught.value
    return caught.value


class Pause:
    """Asks for a lock with `wait=0` ten times a second, which keeps its store in use."""

    def __init__(self, lock):
        self._lock, self._refusals = lock, []

    async def after(self, fault, *arguments):
        """Take the lock once, cause the fault, and go on asking until the lock is granted."""
        await cycle(self._lock)
        await asyncio.to_thread(fault, *arguments)
        while True:
            asked = monotonic()
            try:
                await cycle(self._lock)
            except LockUnavailable as error:
                if seconds_left(error):
                    self._refusals.append((asked, monotonic(), error))
            else:
                self._granted = monotonic()
                return self
            await asyncio.sleep(0.1)

    @property
    def errors(self):
        return [error for _, _, error in self._refusals]

    @property
    def seconds(self):
        """How long it surely lasted. A slow machine only makes this less."""
        return self._refusals[-1][0] - self._refusals[0][1] if self._refusals else 0

    def was_announced_truthfully(self):
        """Each error put the end between the last refusal and the grant, to within 0.1 s."""
        last_refused = self._refusals[-1][0]
        return all(
            asked + seconds_left(error) - 0.1 <= self._granted
            and answered + seconds_left(error) + 0.1 >= last_refused
            for asked, answered, error in self._refusals
        )


async def renewed_on(server, *leases):
    """Return once each lease's key has been written or extended there."""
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


async def kept(*leases):
    """Each lease outlives the deadline that it has now, so Redis has renewed it since."""
    deadlines = {lease: monotonic() + lease.remaining for lease in leases}
    while deadlines:
        await asyncio.sleep(0.1)
        for lease in leases:
            lease.check()
        now = monotonic()
        deadlines = {each: end for each, end in deadlines.items() if now + each.remaining < end + 1}


def lock_of(site, name="order", *, ttl=TTL, wait=PATIENT, **options):
    """A lock in a process of its own, with the default settings of a store."""
    return Lock(own(site), name, ttl=ttl, wait=wait, **options)


def flood(server):
    """Write expiring keys until every key that had a TTL before has been evicted."""
    admin = server.admin
    admin.set("bait", "", ex=3600)
    doomed = [key for key in admin.keys("*") if admin.pttl(key) > 0]
    for batch in itertools.takewhile(lambda _: admin.exists(*doomed), range(200)):
        pipeline = admin.pipeline(transaction=False)
        for number in range(50):
            pipeline.set(f"cache:{batch}:{number}", "x" * 10_000, ex=3600)
        pipeline.execute()
    assert not admin.exists(*doomed)


def name_on(cluster, server):
    names = (f"order:{n}" for n in itertools.count())
    return next(name for name in names if cluster.primary(key_of(name)) is server)


def name_in_slot(slot):
    names = (f"order:{n}" for n in itertools.count())
    return next(name for name in names if slot_of(key_of(name)) == slot)
