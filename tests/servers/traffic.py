"""The steady use of a busy service, which routine work on its Redis must not disturb."""

import asyncio
import itertools
from time import monotonic

from asynclock import Lock, LockError
from tests.servers.support import PATIENT, kept, own
from tests.support.actors import cycle


class Traffic:
    """Twenty long holders, 20 requests a second with `wait=2`, and a new process every 3 s with
    `wait=0`, all with default settings. Leaving the block asserts that none of them has suffered.
    """

    def __init__(self, site, wait=2, **options):
        self._wait = wait
        self._connect = lambda: own(site, **options)
        self._failures, self._requests, self._names = [], set(), itertools.count()
        self.waits = []  # of the requests, in seconds

    async def __aenter__(self):
        self._clients = [self._connect() for _ in range(4)]
        locks = [Lock(self._clients[n % 4], f"held:{n}", wait=PATIENT) for n in range(20)]
        self._leases = await asyncio.gather(*(lock.acquire() for lock in locks))
        self._sources = [
            asyncio.create_task(self._every(0.05, self._request)),
            asyncio.create_task(self._every(3, self._new_process)),
        ]
        # The work is to meet stores in steady use, on a primary that they have confirmed.
        await asyncio.sleep(2)
        return self

    async def __aexit__(self, kind, *_):
        try:
            if kind is None:
                await kept(*self._leases)
        finally:
            for source in self._sources:
                source.cancel()
            await asyncio.wait([*self._sources, *self._requests])
        if kind is None:
            assert not self._failures, f"{len(self._failures)} failed: {set(self._failures)}"
            assert len(self.waits) > 10
            await asyncio.gather(*(lease.release() for lease in self._leases))

    async def _every(self, seconds, function):
        while True:
            request = asyncio.create_task(self._noting_failure(function))
            self._requests.add(request)
            request.add_done_callback(self._requests.discard)
            await asyncio.sleep(seconds)

    async def _noting_failure(self, function):
        try:
            await function(next(self._names))
        except LockError as error:
            self._failures.append(f"{function.__name__}: {type(error).__name__}: {error.reason}")

    async def _request(self, number):
        began = monotonic()
        async with Lock(self._clients[number % 4], f"request:{number}", wait=self._wait):
            self.waits.append(monotonic() - began)

    async def _new_process(self, number):
        await cycle(Lock(self._connect(), f"job:{number}", wait=0))
