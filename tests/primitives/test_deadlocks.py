"""Naming tasks that wait for each other."""

import asyncio

import pytest

from asynclock import Holder, Lock, Snapshot, Store, Waiter
from asynclock._core import deadlock, timing
from tests.support.actors import LONG
from tests.support.observing import warned
from tests.support.waiting import eventually


def name(text, holders, waiters, limit=None):
    """Each letter is a task."""
    return Snapshot(
        text,
        tuple(Holder("host", 1, task, 1, 0, 1, "exclusive") for task in holders),
        tuple(Waiter("host", 1, task, 0, "exclusive") for task in waiters),
        limit,
    )


@pytest.mark.parametrize(
    ("snapshots", "expected"),
    [
        ([name("x", "A", "B"), name("y", "B", "A")], ["AB"]),
        ([name("x", "A", "C"), name("y", "B", "A"), name("z", "C", "B")], ["ABC"]),
        ([name("x", "A", "B"), name("y", "B", "C")], []),
        ([name("x", "A", "A")], ["A"]),
        ([name("w", "C", "D"), name("x", "A", "BC"), name("y", "B", "A")], ["AB"]),
        ([name("x", "AC", "B"), name("y", "B", "A")], ["AB"]),  # a writer needs all readers gone
        ([name("x", "AC", "B", limit=2), name("y", "B", "A")], []),  # C will free a permit
        ([name("x", "AC", "B", limit=2), name("y", "B", "AC")], ["AB"]),
        ([name(n, h, w) for n, h, w in ("xAB", "yBA", "vCD", "wDC")], ["CD", "AB"]),
    ],
)
def test_each_cycle_is_found_once_and_nothing_else(snapshots, expected):
    cycles = deadlock.cycles(snapshots)
    assert ["".join(step.who.task for step in cycle) for cycle in cycles] == expected


async def test_a_long_wait_in_a_deadlock_says_who_holds_and_awaits_what(redis, caplog, monkeypatch):
    monkeypatch.setattr(timing, "LONG_WAIT", 0.5)
    both_hold = asyncio.Barrier(2)

    async def take(first, second, label):
        store = Store(redis)
        async with Lock(store, first, ttl=LONG, label=label):
            await both_hold.wait()
            await Lock(store, second, ttl=LONG, label=label).acquire()

    tasks = [asyncio.create_task(take(*each)) for each in (("x", "y", "a\nb"), ("y", "x", "c"))]
    warning, _ = await eventually(lambda: len(found := warned(caplog, "deadlock")) == 2 and found)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert "holds 'x' and waits for 'y'; 'c' (" in warning
    assert "holds 'y' and waits for 'x'" in warning
    assert "\n" not in warning
