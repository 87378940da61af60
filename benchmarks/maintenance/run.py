"""Runs each operation once for each lock, many side by side, each in a process of its own."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from redis import RedisError

from benchmarks import services
from benchmarks.maintenance.fleet import LOCKS
from benchmarks.maintenance.operations import DEMANDING, OPERATIONS
from benchmarks.maintenance.site import Site
from benchmarks.workers import Failed

ROWS = {operation.__name__.replace("_", "-"): operation for operation in OPERATIONS}


def run(names, jobs, scale, track):
    """Measure. A lock whose run breaks down gets an `error` in that row, and no figures."""
    with services.redis() as setup:
        machine = services.describe(setup.address)
    rows = {
        name: {"row": name, "title": ROWS[name].__doc__, "figures": {}, "errors": {}}
        for name in names
    }
    for is_demanding, at_once in ((False, jobs), (True, 1)):
        turns = [
            (n, lock) for n in names if (ROWS[n] in DEMANDING) == is_demanding for lock in LOCKS
        ]
        pool = ProcessPoolExecutor(at_once, multiprocessing.get_context("fork"))
        try:
            runs = [(*turn, pool.submit(_measure, *turn, scale)) for turn in turns]
            for name, lock, future in track(runs):
                try:
                    rows[name]["figures"][lock] = future.result()
                except (Failed, RedisError, TimeoutError) as error:
                    rows[name]["errors"][lock] = str(error)
        finally:
            pool.shutdown(cancel_futures=True)
    return {"machine": machine, "rounds": 1, "scale": scale, "operations": list(rows.values())}


def _measure(name, lock, scale):
    with Site(lock, scale) as site:
        ROWS[name](site)
    return site.figures
