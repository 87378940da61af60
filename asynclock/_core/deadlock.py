"""Finds tasks that wait for each other, in snapshots of the names that they hold and await."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from .errors import shorten
from .snapshot import Holder, Snapshot, Waiter

_Task = tuple[str | None, int | None, str | None]


class Step(NamedTuple):
    """One task of a cycle. The next step's task holds what this one waits for."""

    who: Waiter
    holds: str
    waits_for: str


def cycles(snapshots: Iterable[Snapshot]) -> list[list[Step]]:
    """Each deadlock, once. A task is known by its host, its process id and its name.

    A semaphore with a holder that can still move is no deadlock, since that frees a permit.
    """
    holders: dict[str, list[_Task]] = {}
    permits: set[str] = set()
    waits: dict[_Task, tuple[str, Waiter]] = {}
    for snapshot in snapshots:
        if snapshot.waiters:
            holders[snapshot.name] = [_task(h) for h in snapshot.holders if h.state == "held"]
            if snapshot.limit is not None:
                permits.add(snapshot.name)
            waits.update({_task(waiter): (snapshot.name, waiter) for waiter in snapshot.waiters})
    stuck = _stuck_names(holders, permits, waits)

    def stuck_holder(name: str) -> _Task:
        return next(task for task in holders[name] if task in waits and waits[task][0] in stuck)

    found, seen = [], set[str]()
    for name in sorted(stuck):
        path: list[Step] = []
        while name not in seen:
            seen.add(name)
            awaited, waiter = waits[stuck_holder(name)]
            path.append(Step(waiter, name, awaited))
            name = awaited
        held = [step.holds for step in path]
        if name in held:
            found.append(path[held.index(name) :])
    return found


def describe(cycle: list[Step]) -> str:
    return "; ".join(
        f"{step.who} holds {shorten(step.holds)!r} and waits for {shorten(step.waits_for)!r}"
        for step in cycle
    )


def _stuck_names(
    holders: dict[str, list[_Task]], permits: set[str], waits: dict[_Task, tuple[str, Waiter]]
) -> set[str]:
    """What is left once every name that can come free has been struck off."""
    blocked_by: dict[str, list[str]] = defaultdict(list)  # the names whose holders wait for a name
    to_move: dict[str, int] = {}  # how many more of a name's holders must move to free it
    for name, tasks in holders.items():
        waiting = [task for task in tasks if task in waits]
        to_move[name] = int(0 < len(waiting) == len(tasks)) if name in permits else len(waiting)
        for task in waiting:
            blocked_by[waits[task][0]].append(name)
    free = [name for name, count in to_move.items() if not count]
    for name in free:  # grows as we go
        for other in blocked_by[name]:
            to_move[other] -= 1
            if to_move[other] == 0:
                free.append(other)
    return holders.keys() - set(free)


def _task(claim: Holder | Waiter) -> _Task:
    return claim.host, claim.pid, claim.task
