"""The contract suite, with each primitive under test in a thread, against an asynchronous rival.

What is left out is about cancellation, or about the state of an event loop.
"""
# ruff: noqa: F401, F811

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from asynclock import Quorum, Store, sync
from tests.contract.conftest import site
from tests.contract.sites import KINDS, Contest
from tests.contract.test_bounds import (
    test_a_reentrant_block_nests_and_only_the_outermost_releases,
    test_wait_covers_a_frozen_server_and_the_late_request_leaves_nothing,
)
from tests.contract.test_deadline import (
    test_a_holder_rides_out_the_loss_of_its_connections,
    test_the_deadline_precedes_the_expiry_by_a_tenth_of_the_ttl,
)
from tests.contract.test_exclusion import (
    test_a_fence_grows_across_expiry,
    test_a_holder_excludes_a_set_nx_client,
    test_a_holder_keeps_its_rival_out_until_it_leaves,
    test_a_set_nx_client_excludes_us_until_it_deletes_its_key,
    test_a_stale_release_leaves_the_next_holder_alone,
    test_conflicting_leases_are_never_valid_together,
    test_fences_grow_across_release_and_flushall,
)
from tests.contract.test_loss import (
    test_a_loss_first_seen_at_release_is_raised,
    test_the_exception_of_the_body_comes_out_with_a_note_about_the_loss,
)
from tests.contract.test_order import (
    test_a_holder_that_comes_straight_back_goes_behind_the_waiter,
    test_a_waiter_does_not_poll,
    test_waiters_enter_in_order_of_arrival,
)
from tests.contract.test_orphans import (
    test_a_cancelled_holder_releases,
    test_a_waiter_that_times_out_never_enters_and_leaves_no_queue_entry,
)

SUBJECTS = {
    "lock": sync.Lock,
    "semaphore": lambda store, name, **options: sync.Semaphore(store, name, 1, **options),
    "read": lambda store, name, **options: sync.RWLock(store, name, **options).read(),
    "write": lambda store, name, **options: sync.RWLock(store, name, **options).write(),
    "multi": lambda store, name, **options: sync.MultiLock(store, [f"{name}:b", name], **options),
}


class InThreads:
    """Lets a test await a synchronous lock or lease. Each task has a thread of its own."""

    def __init__(self, target, threads):
        self._target, self._threads = target, threads

    def __getattr__(self, name):
        if name not in ("acquire", "release", "locked", "revoke", "inspect"):
            return getattr(self._target, name)
        return lambda: self._call(getattr(self._target, name))

    async def __aenter__(self):
        return await self._call(self._target.__enter__)

    async def __aexit__(self, *details):
        await self._call(lambda: self._target.__exit__(*details))

    async def _call(self, function):
        thread = self._threads.setdefault(asyncio.current_task(), ThreadPoolExecutor(1))
        result = await asyncio.wrap_future(thread.submit(function))
        return InThreads(result, self._threads) if isinstance(result, sync.Lease) else result


class ThreadedContest(Contest):
    def __init__(self, site, kind):
        super().__init__(site, kind)
        self.threads, self._stores = {}, {}
        self._subject = lambda redis, name, **options: InThreads(
            SUBJECTS[kind](self._store_of(redis), name, **options), self.threads
        )

    def _store_of(self, redis):
        if isinstance(redis, Store | Quorum):
            return redis
        return self._stores.setdefault(id(redis), Store(redis))


@pytest.fixture
def contest(site, kind):
    contest = ThreadedContest(site, kind)
    yield contest
    for thread in contest.threads.values():
        thread.shutdown(wait=False)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param
