"""One run: a seeded schedule of faults on one topology, and the verdict on its history."""

import itertools
import math
import random
import time
import traceback
from collections import Counter
from dataclasses import dataclass

from . import client_faults, server_faults  # noqa: F401  (they register their faults)
from .checks import Violation, still_stuck, violations
from .history import Fault, History
from .holes import known_hole
from .rig import Rig
from .scene import FAULTS, Scene, faults_for

PATIENCE = 60  # seconds from healing until every task must have finished a lease


@dataclass
class Result:
    topology: str
    seed: int
    history: History
    violations: list[Violation]
    in_holes: Counter

    @property
    def faults(self):
        return self.history.faults[1:]  # the first entry is the start-up


def schedule(topology, seed, count, only=()):
    """Shuffled rounds of every fault that applies, so that a long run has as many of each."""
    names = [name for name in faults_for(topology) if not only or name in only]
    dice = random.Random(f"{topology}:{seed}")
    rounds = (dice.sample(names, len(names)) for _ in range(count))
    return list(itertools.islice(itertools.chain.from_iterable(rounds), count))


def run(topology, seed, faults, directory, peer="asynclock"):
    """Inject the named faults in turn. The history and the logs go to `directory`."""
    with Rig(topology, peer, seed, directory / f"{topology}-{seed}.jsonl") as rig:
        name = "start-up"
        try:
            going = watch_recovery(rig, name, time.monotonic())
            for index, name in enumerate(faults):
                if not going:
                    break
                scene = Scene(rig, random.Random(f"{seed}:{index}"))
                start = time.monotonic()
                FAULTS[name][0](scene)
                rig.group.settle(timeout=90)
                going = watch_recovery(rig, name, start)
        except Exception:
            rig.journal.error(f"the run broke down in {name}: {traceback.format_exc()}")
        history = rig.finish()
    found = [(each, known_hole(each, history.windows)) for each in violations(history)]
    unexcused = [violation for violation, hole in found if not hole]
    return Result(topology, seed, history, unexcused, Counter(hole for _, hole in found if hole))


def watch_recovery(rig, name, start):
    """Record the fault, once every task has made progress or has had its time. Say which."""
    processes = [worker.pid for worker in rig.workers.values()]
    fault = Fault(name, start, time.monotonic(), math.inf, processes, rig.workloads)
    while stuck := still_stuck(rig.journal.history(), fault):
        if time.monotonic() > fault.healed + PATIENCE:
            break
        time.sleep(0.1)
    fault.watched_until = time.monotonic()
    rig.journal.record("fault", **vars(fault))
    return not stuck
