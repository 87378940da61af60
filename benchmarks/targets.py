"""The speed targets: what is run for each, and the checks on its figures."""

import operator
from dataclasses import dataclass, replace

from benchmarks import contenders, contention, probes, services
from benchmarks.contention import Workload, medians
from benchmarks.units import fraction, percent, rate, ratio, seconds
from benchmarks.workers import Failed

ONE_TASK = Workload()
DISTINCT = Workload(tasks=200, names=200)
HOT = Workload(processes=4, tasks=16, hold=0, seconds=3)
PERMITS = Workload(processes=4, tasks=16, hold=0.01, limit=8, seconds=1)
READ_MOSTLY = replace(PERMITS, limit=PERMITS.contenders, reads=0.9)
HELD_FOR = 13.5  # past the default ttl, and four whole periods of renewal

COMPARISONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt, "=": operator.eq}


@dataclass
class Session:
    """Runs the contenders of a row in turn, round after round, and keeps every figure."""

    setup: contenders.Setup
    rounds: int
    scale: float
    many: int

    def __post_init__(self):
        self.runs = {}

    def measure(self, **entries):
        """The median figures of each `(contender, workload)` or `(contender, workload, url)`."""
        for label in entries:
            self.runs[label] = []
        for _ in range(self.rounds):
            for label, entry in entries.items():
                self.runs[label].append(self._run(*entry))
        return [medians(self.runs[label]) for label in entries]

    def _run(self, contender, workload, url=None):
        setup = replace(self.setup, address=url or self.setup.address)
        return contention.run(
            contender, setup, replace(workload, seconds=workload.seconds * self.scale)
        )


def check(what, figures, value, show, comparison=None, bound=None, stretch=False):
    """One line of the table. Without a comparison it only informs."""
    return {
        "check": what,
        "figures": figures,
        "value": value,
        "result": show(value),
        "target": f"{comparison} {show(bound)}" if comparison else None,
        "stretch": stretch,
        "met": value is not None and COMPARISONS[comparison](value, bound) if comparison else None,
    }


def faster(peer, ours, theirs, bound=None, stretch=False):
    ours, theirs = ours["throughput"], theirs["throughput"]
    figures = f"{rate(ours)} vs {rate(theirs)}"
    comparison = ">=" if bound else None
    return check(f"throughput vs {peer}", figures, ours / theirs, ratio, comparison, bound, stretch)


def against_redis_py(session, workload, target, stretch):
    ours, theirs = session.measure(
        asynclock=(contenders.lock, workload), redis_py=(contenders.redis_py, workload)
    )
    return [
        faster("redis-py", ours, theirs, target),
        faster("redis-py", ours, theirs, stretch, stretch=True),
    ]


def single(session):
    return "1 task", against_redis_py(session, ONE_TASK, 1.2, 1.5)


def names(session):
    return "200 tasks, distinct names", against_redis_py(session, DISTINCT, 6, 10)


def hot(session):
    ours, fifo, unfair = session.measure(
        asynclock=(contenders.lock, HOT),
        redis_fifo_lock=(contenders.redis_fifo_lock, HOT),
        redis_py=(contenders.redis_py, HOT),
    )
    mine, theirs = ours["wait_max"], unfair["wait_max"]
    waits = f"{seconds(mine)} vs {seconds(theirs)}"
    return "4 x 16 tasks, one name", [
        faster("redis-fifo-lock", ours, fifo, 3),
        check(
            "worst wait vs redis-py", waits, mine / theirs, lambda x: f"1/{1 / x:.3g}", "<=", 0.02
        ),
        check("Jain fairness", "", ours["fairness"], fraction, ">=", 0.99),
        faster("redis-py", ours, unfair, 1, stretch=True),
    ]


def held(session):
    duration = HELD_FOR * session.scale
    figures = probes.held(session.setup, session.many, duration)
    session.runs["asynclock"] = [figures]
    return f"{session.many:,} locks held for {duration:.3g} s", [
        check("locks lost", "", figures["lost"], str, "=", 0),
        check("share of a core", "", figures["cpu"], percent, "<", 0.05),
        check("memory a lease", "", figures["bytes"], "{:,.0f} B".format, "<", 2000),
    ]


def waiters(session):
    few = replace(HOT, tasks=25, seconds=1.5)
    many = replace(few, tasks=max(1, session.many // few.processes))
    figures = session.measure(many=(contenders.lock, many), few=(contenders.lock, few))
    long, short = (1 / each["throughput"] for each in figures)
    costs = f"{seconds(long)} vs {seconds(short)}"
    return f"{many.contenders:,} waiters, one name", [
        check("hand-off vs 100 waiters", costs, long / short, ratio, "<=", 1.5)
    ]


def replica(session):
    with services.replicated_redis() as url:
        ours, theirs = session.measure(
            asynclock=(contenders.lock, DISTINCT, url), redis_py=(contenders.redis_py, DISTINCT)
        )
    return "200 names, one replica", [faster("redis-py with none", ours, theirs, 3)]


def takeover(session):
    setup = replace(session.setup, ttl=1)
    duration, count = 60 * session.scale, max(1, session.many // 10)
    figures = probes.held(setup, count, duration, busy=True)
    kills = [probes.takeover(contenders.graceful_lock, setup) for _ in range(session.rounds)]
    session.runs |= {"held": [figures], "kills": kills}
    worst = max(kill["takeover"] for kill in kills)
    held = f"{count:,} held for {duration:.3g} s"
    return "ttl=1", [
        check("locks lost on a busy loop", held, figures["lost"], str, "=", 0),
        check("worst takeover after kill -9", "stall_grace=30", worst, seconds, "<=", 1.2),
    ]


def semaphore(session):
    figures = session.measure(
        asynclock=(contenders.semaphore, PERMITS),
        asyncio=(contenders.local_semaphore, replace(PERMITS, processes=1, tasks=64)),
    )
    ours, local = (each["utilisation"] for each in figures)
    shares = f"{percent(ours)} vs {percent(local)}"
    return "Semaphore(8), 4 x 16 tasks, 10 ms holds", [
        check("use vs asyncio.Semaphore", shares, ours / local, ratio, ">=", 0.9)
    ]


def rwlock(session):
    shared, mutex = session.measure(
        rwlock=(contenders.read_write_lock, READ_MOSTLY),
        lock=(contenders.lock, replace(PERMITS, limit=1)),
    )
    return "RWLock, 90% reads, 4 x 16 tasks, 10 ms holds", [
        faster("Lock", shared, mutex),
        check("worst wait", "", shared["wait_max"], seconds),
    ]


def telemetry(session):
    workload = replace(DISTINCT, seconds=1)
    on, off = session.measure(
        on=(contenders.traced_lock, workload), off=(contenders.lock, workload)
    )
    idle = probes.idle_telemetry(session.setup)
    session.runs["hooks"] = [idle]
    cycle = 1 / off["throughput"]
    cost = f"{idle['hooks']:.2g} x {seconds(idle['seconds'])} in {seconds(cycle)}"
    share = idle["hooks"] * idle["seconds"] / cycle
    return "Telemetry, 200 names", [
        check("off: share of a cycle", cost, share, percent, "<", 0.02),
        faster("off, when on", on, off) | {"check": "on: throughput vs off"},
    ]


ROWS = {
    row.__name__: row
    for row in (single, names, hot, held, waiters, replica, takeover, semaphore, rwlock, telemetry)
}


def run(rows, rounds, scale, many, track):
    """Measure the named rows. A row that fails carries an `error`, and the others still run."""
    results = []
    with services.redis() as setup:
        machine = services.describe(setup.address)
        for name in track(rows):
            session = Session(setup, rounds, scale, many)
            try:
                title, checks = ROWS[name](session)
            except Failed as error:
                results.append({"row": name, "error": str(error)})
            else:
                results.append(
                    {"row": name, "workload": title, "checks": checks, "runs": session.runs}
                )
    return {"machine": machine, "rounds": rounds, "scale": scale, "rows": results}
