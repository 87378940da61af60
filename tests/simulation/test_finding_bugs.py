"""The simulator can fail: it finds the holes of an old release, and bugs planted in the library."""

from dataclasses import replace

import pytest

from benchmarks.faults.checks import EARLY_RERUN, OVERLAP
from benchmarks.simulate.library import StalePatch, load
from benchmarks.simulate.plan import plan_of
from benchmarks.simulate.promises import NEEDLESS_LOSS
from benchmarks.simulate.redis_model.server import Config
from benchmarks.simulate.run import simulate

OLD_RELEASE = "ee1dc4a"
EVICTING = Config(policy="volatile-lru", hidden_fields=("maxmemory",))
HOLES = {
    "a new process after a restart": (
        OVERLAP,
        {"topology": "single", "kinds": ["restart-empty", "crash"], "workloads": ["lock"]},
    ),
    "promotion of an uncounted replica": (
        OVERLAP,
        {"topology": "replicated", "kinds": ["promote-stale"], "workloads": ["lock"]},
    ),
    "a primary cut off with a replica": (
        OVERLAP,
        {"topology": "replicated", "kinds": ["split"], "workloads": ["lock"], "replicas": 2},
    ),
    "a restart during a longer hold": (
        EARLY_RERUN,
        {"topology": "single", "kinds": ["restart-empty"], "workloads": ["min_hold"], "gap": 4},
    ),
    "an address that moves late": (
        OVERLAP,
        {"topology": "replicated", "kinds": ["promote-live", "reset"], "workloads": ["lock"]},
    ),
    "eviction on a server that hides maxmemory": (
        OVERLAP,
        {"topology": "single", "kinds": ["evict"], "workloads": ["lock"], "config": EVICTING},
    ),
    "a blocked event loop": (
        NEEDLESS_LOSS,
        {"topology": "single", "kinds": ["block"], "workloads": ["lock"]},
    ),
}


def first_run_with(kind, library, settings, runs=60):
    """The first seed and plan that give such a violation, or None."""
    for seed in range(runs):
        plan = replace(plan_of(seed), **{"config": Config(), "through_redis_py": False} | settings)
        if any(each.kind == kind for each in simulate(library, seed, plan, 20).violations):
            return seed, plan
    return None


def assert_found_and_absent_from_the_checkout(kind, library, settings):
    found = first_run_with(kind, library, settings)
    assert found is not None
    assert simulate(load(), *found, 20).violations == []


@pytest.mark.parametrize("hole", HOLES)
def test_it_finds_a_hole_of_the_old_release(hole):
    kind, settings = HOLES[hole]
    assert first_run_with(kind, load(OLD_RELEASE), settings)


def test_a_patch_that_no_longer_applies_is_refused():
    with pytest.raises(StalePatch, match="0 places"):
        load(patches=(("__init__.py", "no such line", ""),))
