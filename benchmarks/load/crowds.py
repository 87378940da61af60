"""What the worker processes of the load rows do."""

import asyncio
import logging
import resource
import subprocess
import sys
import time
from contextlib import contextmanager

import asynclock
from benchmarks.probes import BATCH, in_batches
from benchmarks.workers import Failed, report_and_wait, running

BYSTANDERS = 100


def primitive(store, name, limit, **options):
    if limit > 1:
        return asynclock.Semaphore(store, name, limit, **options)
    return asynclock.Lock(store, name, **options)


async def keep_leases(pipe, setup, meanwhile=None, *args):
    """Hold leases on names that nobody else wants, until told to count how many were lost."""
    store = setup.store()
    leases = await in_batches(
        lambda number: asynclock.Lock(store, f"bystander{number}", ttl=setup.ttl).acquire(),
        BYSTANDERS,
    )
    await report_and_wait(pipe)
    if meanwhile:
        await report_and_wait(pipe, await meanwhile(store, *args))
    return sum(await asyncio.gather(*map(_was_lost, leases)))


async def _was_lost(lease):
    try:
        await lease.release()
    except asynclock.LockLost:
        return True
    return False


@contextmanager
def bystanders(setup, *meanwhile):
    """Yield a worker that runs `keep_leases`, once it holds them."""
    with running((keep_leases, setup, *meanwhile)) as (worker,):
        worker.receive()
        yield worker


async def acquire_in_one_tick(store, count):
    async def take(number):
        try:
            async with asynclock.Lock(store, f"burst{number}"):
                return True
        except asynclock.LockError:
            return False

    began = time.monotonic()
    granted = sum(await asyncio.gather(*map(take, range(count))))
    return granted, time.monotonic() - began


async def crawl(store, each_pass, seconds):
    logging.getLogger("asynclock").setLevel(logging.ERROR)  # it would warn of the blocked loop
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        time.sleep(each_pass)
        await asyncio.sleep(0)


async def block(pipe, setup, name, limit):
    """Hold every permit of a name, until told to let go."""
    lock = primitive(setup.store(), name, limit)
    leases = await in_batches(lambda _: lock.acquire(), limit)
    await report_and_wait(pipe)
    await asyncio.gather(*(lease.release() for lease in leases))


async def queue_up(pipe, setup, name, limit, count):
    """Each of `count` tasks waits for one turn. Returns when they had them."""
    lock = primitive(setup.store(), name, limit, wait=None)

    async def take():
        async with lock:
            return time.monotonic()

    tasks = []
    for first in range(0, count, BATCH):
        tasks += [asyncio.create_task(take()) for _ in range(min(BATCH, count - first))]
        await asyncio.sleep(0.001)
    return await asyncio.gather(*tasks)


async def read_together(pipe, setup, name, count):
    lock = asynclock.RWLock(setup.store(), name).read()
    leases = await in_batches(lambda _: lock.acquire(), count)
    await report_and_wait(pipe, len(leases))


async def hold_names(pipe, setup, stem, count):
    store = setup.store()
    leases = await in_batches(
        lambda number: asynclock.Lock(store, f"{stem}{number}", ttl=setup.ttl).acquire(), count
    )
    await report_and_wait(pipe, len(leases))


async def look(pipe, setup, name, call):
    """Call `locked` or `inspect`. Returns what it saw, counted, and the seconds it took."""
    store = setup.store()
    await asynclock.Lock(store, "elsewhere").locked()
    began = time.monotonic()
    answer = await getattr(asynclock.Lock(store, name), call)()
    took = time.monotonic() - began
    return (len(answer.waiters) if call == "inspect" else answer), took


async def list_locks(pipe, setup, containing):
    """Run `asynclock ls`. Returns how many lines have this text, the seconds and the peak bytes."""
    began = time.monotonic()
    command = [sys.executable, "-m", "asynclock", "ls", "--url", setup.address]
    done = subprocess.run(command, capture_output=True, text=True)
    took = time.monotonic() - began
    if done.returncode:
        raise Failed(f"asynclock ls: {done.stderr.strip()[-300:]}")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    listed = sum(containing in line for line in done.stdout.splitlines())
    return listed, took, peak * (1 if sys.platform == "darwin" else 1024)


async def take_many_names(pipe, setup, sizes, too_many, rounds):
    store = asynclock.Store(setup.client())
    await store.ready()

    def names(count):
        return [f"item{number:06}" for number in range(count)]

    cycles = {size: [] for size in sizes}
    for _ in range(rounds):
        for size in sizes:
            wanted, began = names(size), time.monotonic()
            async with asynclock.MultiLock(store, wanted, wait=None):
                pass
            cycles[size].append(time.monotonic() - began)

    async def refusal(wanted, expected):
        began = time.monotonic()
        try:
            await asynclock.MultiLock(store, wanted, wait=0).acquire()
        except expected as error:
            return time.monotonic() - began, len(str(error))
        raise Failed(f"a MultiLock of {len(wanted):,} names did not raise {expected.__name__}")

    async with asynclock.Lock(store, names(1)[0]):
        _, busy = await asyncio.create_task(refusal(names(max(sizes)), asynclock.LockTimeout))
    refused_in, excess = await refusal(names(too_many), ValueError)
    return {"cycles": cycles, "refused_in": refused_in, "message": max(busy, excess)}
