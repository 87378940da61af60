"""One timed run: tasks in several processes take locks in a loop, watched for overlaps."""

import asyncio
import math
import random
import statistics
import time
import uuid
from dataclasses import dataclass, field, replace

from redis import Redis

from benchmarks.contenders import Setup
from benchmarks.workers import Failed, processes, report_and_wait, running


@dataclass(frozen=True)
class Workload:
    processes: int = 1
    tasks: int = 1  # in each process
    names: int = 1
    hold: float | None = None  # the body is `sleep(hold)`, or empty
    seconds: float = 1.5
    limit: int = 1  # how many may hold a name at once
    reads: float = 0.0  # the share of acquisitions that are shared; the rest then exclude all

    @property
    def contenders(self):
        return self.processes * self.tasks


@dataclass
class Tally:
    """What one task did within the timed window."""

    acquisitions: int = 0
    held: float = 0.0
    overlaps: int = 0
    waits: list[float] = field(default_factory=list)
    waiting_since: float = math.inf


def run(contender, setup: Setup, workload: Workload, redis_url=None):
    """Measure once, and return the figures; with `redis_url`, also what it cost that server.

    Raises `Failed` if the lock raised, made no progress, or let in more than it may.
    """
    setup = replace(setup, tasks=workload.tasks, limit=workload.limit)
    inside = processes.RawArray("q", workload.names * workload.processes)
    stem = f"{setup.prefix}{uuid.uuid4().hex[:6]}:"
    jobs = [
        (_work, contender, setup, workload, stem, inside, process)
        for process in range(workload.processes)
    ]
    with running(*jobs) as workers:
        for worker in workers:
            worker.receive()
        # A long queue takes some locks seconds to form.
        warm_up = min(max(0.3, workload.contenders / 400), workload.seconds)
        begin = time.monotonic() + warm_up
        end = begin + workload.seconds
        for worker in workers:
            worker.send((begin, end))
        rates = _server_rates(redis_url, begin, end) if redis_url else {}
        tallies = [tally for each in workers for tally in each.receive(warm_up + workload.seconds)]
    if workload.seconds < 1 and not any(tally.acquisitions or tally.overlaps for tally in tallies):
        # A busy machine can sit out a run this short, which says nothing about the lock.
        return run(contender, setup, replace(workload, seconds=2 * workload.seconds), redis_url)
    figures = summarise(tallies, workload)
    return figures | {name: rate / figures["throughput"] for name, rate in rates.items()}


def summarise(tallies, workload):
    if overlaps := sum(tally.overlaps for tally in tallies):
        raise Failed(f"exclusion was broken {overlaps} times")
    counts = [tally.acquisitions for tally in tallies]
    total = sum(counts)
    if not total:
        raise Failed(f"nobody acquired in {workload.seconds:g} s")
    waits = sorted(wait for tally in tallies for wait in tally.waits)
    jain = total**2 / (len(counts) * sum(count**2 for count in counts))
    return {
        "throughput": total / workload.seconds,
        "wait_p50": waits[math.ceil(0.5 * len(waits)) - 1],
        "wait_p99": waits[math.ceil(0.99 * len(waits)) - 1],
        "wait_max": waits[-1],
        # With fewer turns than tasks, even a perfect queue would look unfair.
        "fairness": jain if total >= len(counts) else None,
        "utilisation": sum(tally.held for tally in tallies)
        / (workload.seconds * workload.limit * workload.names),
    }


def medians(rounds):
    """The median of each figure over the rounds that have it."""
    known = {key: [each[key] for each in rounds if each[key] is not None] for key in rounds[0]}
    return {key: statistics.median(values) if values else None for key, values in known.items()}


def _server_rates(url, begin, end):
    with Redis.from_url(url) as redis:
        redis.ping()

        def sample(when):
            time.sleep(max(0, when - time.monotonic()))
            stats, cpu = redis.pipeline(transaction=False).info("stats").info("cpu").execute()
            used = cpu["used_cpu_sys"] + cpu["used_cpu_user"]
            return time.monotonic(), stats["total_commands_processed"], used

        elapsed, commands, used = (b - a for a, b in zip(sample(begin), sample(end), strict=True))
    return {"commands": commands / elapsed, "server_cpu": used / elapsed}


async def _work(pipe, contender, setup, workload, stem, inside, process):
    take = contender(setup)
    numbers = range(process * workload.tasks, (process + 1) * workload.tasks)

    async def connect(number):
        async with take(f"{stem}own{number}"):
            pass

    await asyncio.gather(*map(connect, numbers))
    begin, end = await report_and_wait(pipe)
    cells = memoryview(inside).cast("B").cast("q")

    async def contend(number, tally):
        which = number % workload.names
        name = f"{stem}{which}"
        # Each process counts its holders of a name in a cell that only it writes.
        room = cells[which * workload.processes : (which + 1) * workload.processes]
        hold, limit, reads = workload.hold, workload.limit, workload.reads
        dice = random.Random(number).random if reads else None
        now = time.monotonic
        while True:
            shared = reads and dice() < reads
            weight = limit if reads and not shared else 1
            tally.waiting_since = asked = now()
            async with take(name, shared=True) if shared else take(name):
                entered = now()
                room[process] += weight
                # A sum that straddles a hand-off can count both sides, so look twice.
                if sum(room) > limit and sum(room) > limit:
                    tally.overlaps += 1
                if entered < end:
                    tally.waiting_since = math.inf
                    if entered >= begin:
                        tally.acquisitions += 1
                        tally.waits.append(entered - (asked if asked > begin else begin))
                if hold is not None:
                    await asyncio.sleep(hold)
                    tally.held += max(0, min(now(), end) - max(entered, begin))
                room[process] -= weight
            if entered >= end:
                return

    tallies = {number: Tally() for number in numbers}
    tasks = [asyncio.create_task(contend(*each)) for each in tallies.items()]
    last_exit = end + (workload.hold or 0) + 0.02
    done, _ = await asyncio.wait(
        tasks, timeout=last_exit - time.monotonic(), return_when=asyncio.FIRST_EXCEPTION
    )
    for task in done:
        task.result()
    for tally in tallies.values():
        # Left out, a starved task would improve the figures.
        if tally.waiting_since < end:
            tally.waits.append(end - max(tally.waiting_since, begin))
    return list(tallies.values())
