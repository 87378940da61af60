import itertools
import json
import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from verify.faults import checks, promises
from verify.faults.history import Cause, Fault, History, Hold, Journal, Outage, Starvation, Update
from verify.faults.rig import ALREADY_IN_USE
from verify.faults.run import schedule
from verify.faults.scene import faults_for
from verify.faults.starvation import StarvationMeter
from verify.faults.topologies import TOPOLOGIES
from verify.rig.servers import Child

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")
serials = itertools.count()


def hold(start, end, fence=None, *, names=("a",), process=1, workload="lock", **facts):
    facts = {"asked": start, "deadline": end + 1, "left": end, **facts}
    return Hold(str(next(serials)), process, workload, names, start=start, fence=fence, **facts)


def found(*holds, **rest):
    return checks.violations(History({each.id: each for each in holds}, **rest))


def kinds(*holds, **rest):
    return [violation.kind for violation in found(*holds, **rest)]


READ = {"mode": "read"}
PERMIT = {"mode": "permit", "limit": 2}


@pytest.mark.parametrize(
    "holds",
    [
        [hold(0, 1, 1), hold(1, 2, 2)],
        [hold(0, 2, 2), hold(1, 3, 1, names=["b"])],
        [hold(0, 9, 1, deadline=1), hold(2, 3, 2)],
        [hold(0, 9, 1, **READ), hold(1, 9, 2, **READ), hold(2, 9, 3, **READ)],
        [hold(0, 9, 1, **PERMIT), hold(1, 2, 2, **PERMIT), hold(3, 4, 3, **PERMIT)],
        [hold(1, 3, 2, **PERMIT), hold(2, 3, 1, asked=0, **PERMIT)],
        [hold(0, 1, 1, min_hold=5), hold(5, 6, 2, min_hold=5)],
    ],
    ids=["in turn", "other name", "expired", "readers", "permits", "slow entry", "min_hold"],
)
def test_a_good_history_passes(holds):
    assert kinds(*holds) == []


@pytest.mark.parametrize(
    ("holds", "kind"),
    [
        ([hold(0, 2, 1), hold(1.999, 3, 2)], checks.OVERLAP),
        ([hold(0, 2, 1, names=["b", "a"]), hold(1, 3, 2)], checks.OVERLAP),
        ([hold(0, 2, 1, **READ), hold(1, 3, 2)], checks.OVERLAP),
        ([hold(0, 2, 1), hold(1, 3, 2, **READ)], checks.OVERLAP),
        ([hold(n, 9, n, **PERMIT) for n in range(3)], checks.OVERLAP),
        ([hold(0, 1, 2), hold(2, 3, 1, asked=-1)], checks.FENCE_ORDER),
        ([hold(0, 1, 1), hold(2, 3, 1)], checks.FENCE_ORDER),
        ([hold(0, 1, 2, **READ), hold(2, 3, 1, **READ)], checks.FENCE_ORDER),
        ([hold(0, 1, 1, min_hold=5), hold(4, 5, 2, min_hold=5)], checks.EARLY_RERUN),
    ],
)
def test_a_bad_history_is_caught(holds, kind):
    assert kinds(*holds) == [kind]


@pytest.mark.parametrize(
    ("entries", "fits"),
    [
        ([(1, 2, 3), (2, 1, 3)], True),
        ([(1, 2, 3), (2, 2, 3)], False),
        ([(1, 1, 1), (2, 3, 4)], True),
        ([(1, 3, 4), (2, 1, 3)], False),
        ([(2, 3, 4), (1, 1, 1)], True),
        ([(2, 1, 3), (1, 3, 4)], False),
    ],
)
def test_each_grant_must_fit_its_own_limit_with_the_permits_granted_before_it(entries, fits):
    holds = [
        hold(start, 9, fence, asked=0, mode="permit", permits=permits, limit=limit)
        for start, (fence, permits, limit) in enumerate(entries)
    ]
    assert kinds(*holds) == ([] if fits else [checks.OVERLAP])


@pytest.mark.parametrize(
    ("values", "total", "lost"), [([1, None, 2], 2, 0), ([1, 2, 2], 2, 1), ([1, 2], 1, 1)]
)
def test_lost_updates_are_caught(values, total, lost):
    updates = [Update("id", "a", at, value) for at, value in enumerate(values)]
    assert kinds(updates=updates, totals={"a": total}) == [checks.LOST_UPDATE] * lost


@pytest.mark.parametrize(
    ("second", "stalls"),
    [
        (hold(7, 8, process=2), 0),
        (hold(7, 8, process=1), 1),
        (hold(1, 2, process=2), 1),
        (hold(7, 11, process=2), 1),
        (hold(7, 8, process=2, lost=True), 1),
        (hold(7, 8, process=2, workload="election"), 1),
    ],
)
def test_every_task_must_finish_a_lease_after_a_fault_heals(second, stalls):
    fault = Fault("delay", 0, healed=5, watched_until=10, processes=[1, 2], workloads=["lock"])
    assert kinds(hold(5, 6), second, faults=[fault]) == [checks.NO_PROGRESS] * stalls


def test_a_killed_holder_is_valid_until_it_dies(tmp_path):
    journal = Journal(tmp_path / "history")
    journal.record("hold", **{**vars(hold(0, 9)), "id": "first", "deadline": 1})
    journal.record("change", id="first", deadline=5)
    journal.record("killed", process=1, at=3)
    journal.error("a worker crashed")
    journal.close()
    assert journal.history().holds["first"].end == 3
    assert [each.kind for each in checks.violations(journal.history())] == [checks.ERROR]


def test_the_seed_fixes_the_schedule_and_a_round_has_every_fault():
    every = faults_for("cluster")

    def first_round(seed):
        return list(itertools.islice(schedule("cluster", seed), len(every)))

    assert first_round(1) == first_round(1) != first_round(2)
    assert sorted(first_round(1)) == sorted(every)


def verdict(*holds, outages=(), starved=0, is_local=False):
    """The kinds of the violations, and of what starvation excused."""
    starvation = [Starvation(0, 1000, starved)]
    history = History({each.id: each for each in holds}, outages=outages, starvation=starvation)
    judged = promises.judge(history, is_local)
    return [[each.kind for each in found] for found in (judged.violations, judged.excused)]


CLEAN = [[], []]


@pytest.mark.parametrize(
    ("ttl", "outages", "is_needless"),
    [
        (1, [], True),
        (1, [Outage(Cause.BLOCKED, 98, 101)], True),
        (1, [Outage(Cause.AWAY, 99, 101, [2])], True),
        (1, [Outage(Cause.AWAY, 90, 97)], True),
        (1, [Outage(Cause.AWAY, 100.1, 103)], True),
        (1, [Outage(Cause.UNPLANNED, 99, 99.01)], False),
        (10, [Outage(Cause.UNPLANNED, 92, 96)], True),
        (10, [Outage(Cause.UNPLANNED, 92, 96.1)], False),
        (10, [Outage(Cause.UNPLANNED, 97, 110)], True),
        (10, [Outage(Cause.UNPLANNED, 92, 95), Outage(Cause.AWAY, 92, 95, [1])], True),
        (10, [Outage(Cause.UNPLANNED, 92, 95), Outage(Cause.AWAY, 95, 98, [1])], False),
    ],
)
def test_a_lease_may_be_lost_only_to_an_outage_that_is_too_long_for_it(ttl, outages, is_needless):
    lost = hold(50, 100, ttl=ttl, lost=True)
    assert verdict(lost, outages=outages) == [[promises.NEEDLESS_LOSS] * is_needless, []]


@pytest.mark.parametrize(
    ("ttl", "outage", "due"),
    [
        (1, Outage(Cause.UNPLANNED, 10, 20), 100.5),
        (1, Outage(Cause.UNPLANNED, 100, 102, [2]), 100.5),
        (1, Outage(Cause.AWAY, 100, 102), 103),
        (1, Outage(Cause.UNPLANNED, 100, 102), 110),
        (10, Outage(Cause.UNPLANNED, 100, 102), 115),
        (10, Outage(Cause.UNPLANNED, 100, 102, silent=True), 117),
        (10, Outage(Cause.PLANNED, 100, 102), 104),
    ],
)
def test_a_free_name_must_be_granted_when_the_pause_is_over(ttl, outage, due):
    def probe(granted):
        return hold(granted, granted + 0.01, asked=100, ttl=ttl, workload=f"probe {ttl}")

    assert verdict(probe(due), outages=[outage]) == CLEAN
    assert verdict(probe(due + 0.1), outages=[outage]) == [[promises.LONG_PAUSE], []]


def test_starvation_excuses_as_much_as_was_measured():
    lost, late = hold(50, 100, lost=True), hold(2, 3, asked=1, workload="probe 1")
    both = [promises.LONG_PAUSE, promises.NEEDLESS_LOSS]
    assert verdict(lost, late, starved=0.4) == [both, []]
    assert verdict(lost, late, starved=0.6) == [[], both[::-1]]


def test_starvation_excuses_an_overlap_only_in_the_grace_of_a_local_server():
    both, flush = (hold(0, 2, 1), hold(1, 3, 2)), [Outage(Cause.UNPLANNED, 0.6, 0.7)]
    assert verdict(*both, outages=flush, starved=0.3, is_local=True) == [[], [checks.OVERLAP]]
    for facts in [
        {"outages": flush, "starved": 100},
        {"outages": flush, "starved": 0.2, "is_local": True},
        {"starved": 100, "is_local": True},
    ]:
        assert verdict(*both, **facts) == [[checks.OVERLAP], []]


def test_a_job_may_rerun_early_only_where_redis_may_have_forgotten_it():
    runs = hold(10, 11, 1, min_hold=5), hold(14, 15, 2, min_hold=5)
    assert verdict(*runs, outages=[Outage(Cause.UNPLANNED, 12, 13)]) == CLEAN
    for outage in (Outage(Cause.AWAY, 12, 13), Outage(Cause.UNPLANNED, 1, 2)):
        assert verdict(*runs, outages=[outage]) == [[checks.EARLY_RERUN], []]


@on_linux
def test_a_process_that_has_to_share_its_core_is_measured_to_starve(tmp_path):
    one_core = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])"
    journal = Journal(tmp_path / "history")
    with ExitStack() as stack:
        stack.callback(journal.close)
        rivals = [Child([sys.executable, "-c", f"{one_core}\nwhile True: pass"]) for _ in range(2)]
        for rival in rivals:
            stack.callback(rival.kill)
        stack.enter_context(StarvationMeter(journal, lambda: [rivals[0].pid], list))
        time.sleep(1.2)
    # It waits for at least half of the time.
    assert promises.starvation(journal.history(), (0, math.inf)) > 0.4


def check(*args):
    """The report of a run of the checker."""
    command = [sys.executable, "-m", "verify.faults", "--json", *args]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == bool(report["violations"])
    return report


# A lock with a weakness, a fault that it cannot bear, and what the checker must then find.
WEAK = [
    ("redis-py", "single", "flush", [checks.OVERLAP]),
    ("redis-py", "single", "stop-before-write", [checks.LOST_UPDATE]),
    ("graceless", None, "replace-server", [checks.OVERLAP]),
]


@on_linux
def test_the_checker_passes_asynclock_on_each_topology_and_catches_weak_locks(subtests):
    """The runs mostly wait, so they go side by side. All at once, they would starve each other."""

    def run_sound(topologies):
        return check(*(f"--topology={each}" for each in topologies), "--faults=1", "--runs=1")

    def run_weak(peer, topology, fault):
        # With no topology given, the checker takes each that can have the fault.
        chosen = ["--topology", topology] if topology else []
        return check("--peer", peer, *chosen, "--only", fault, "--runs=2", "--faults=1")

    new = [each for each in TOPOLOGIES if each not in ALREADY_IN_USE]
    with ThreadPoolExecutor(2) as pool:
        sound = [(new, pool.submit(run_sound, new))]
        weak = [pool.submit(run_weak, *row[:3]) for row in WEAK[:-1]]
        sound.append((ALREADY_IN_USE, pool.submit(run_sound, ALREADY_IN_USE)))
        weak.append(pool.submit(run_weak, *WEAK[-1][:3]))

    for topologies, run in sound:
        with subtests.test(f"asynclock on {', '.join(topologies)}"):
            report = run.result()
            assert report["violations"] == []
            for topology in topologies:
                assert report["figures"][topology]["faults"] == 1
                assert report["figures"][topology]["updates"] > 0

    for (peer, _, fault, kinds), run in zip(WEAK, weak, strict=True):
        with subtests.test(f"{peer} under {fault}"):
            report = run.result()
            assert report["violations"]
            found = report["violations"] + report["excused"]  # whatever else the machine is doing
            assert [kind for kind in kinds if any(f": {kind} " in line for line in found)] == kinds
            assert not [line for line in found if f": {checks.ERROR} " in line]
