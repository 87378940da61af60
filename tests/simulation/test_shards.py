"""How soon shards are balanced, what moves, and what it costs, in virtual time."""

import asyncio
from asyncio import sleep
from dataclasses import replace

import pytest

from verify.faults.checks import OVERLAP
from verify.faults.shards import UNBALANCED
from verify.simulate.library import load
from verify.simulate.plan import plan_of
from verify.simulate.redis_model.server import Config
from verify.simulate.run import simulate

from .scenes import WITH_REPLICAS, promote, settled, shard_of, switch_over
from .support import simulated, until

NAME = "{asynclock:job}"  # so the roster and all shards are where the scenes' faults strike


class Member:
    def __init__(self, world, target, shards=12, ttl=10):
        self.process, self.stops = world.process(), 0
        with self.process.entered():
            self.shards = world.api.Shards(world.store(target), NAME, shards, ttl=ttl)
        self._task = self.process.start(self._run())

    async def _run(self):
        async with self.shards.running(self._work):
            await asyncio.Event().wait()

    async def _work(self, shard, lease):
        try:
            await asyncio.Event().wait()
        finally:
            self.stops += 1

    def leave(self):
        self.process.loop.call_soon(self._task.cancel)

    @property
    def owned(self):
        with self.process.entered():
            return self.shards.owned


def sizes(members):
    return sorted(len(member.owned) for member in members)


def states(members):
    return [(member.owned, member.stops) for member in members]


async def members_of(world, topology, lists=(12, 12, 12), ttl=10):
    members = []
    for shards in lists:
        members.append(Member(world, topology, shards, ttl))
        await sleep(0.9)
    await sleep(2)
    return members


@pytest.mark.parametrize("kind", ["single", "sentinel", "cluster"])
@simulated
async def test_a_join_and_a_leave_are_balanced_within_2_s(world, kind):
    topology = await settled(world, kind)
    members = await members_of(world, topology, ttl=10)
    await sleep(20)
    stops = sum(member.stops for member in members)
    members.append(Member(world, topology))
    await sleep(2)
    assert sizes(members) == [3, 3, 3, 3]
    members.pop(0).leave()
    await sleep(2)
    assert sizes(members) == [4, 4, 4]
    assert sum(member.stops for member in members) <= stops + 2


@simulated
async def test_a_crowd_that_starts_at_once_is_balanced_within_2_s(world):
    topology = await settled(world)
    members = [Member(world, topology, 50) for _ in range(20)]
    await sleep(2)
    assert sizes(members) == [2] * 10 + [3] * 10
    for member in members[2:]:
        member.leave()
    await sleep(2)
    assert sizes(members[:2]) == [25, 25]


@pytest.mark.parametrize("ttl", [1, 10])
@pytest.mark.parametrize("phase", [0, 0.08, 0.16, 0.24])
@pytest.mark.parametrize("silently", [False, True])
@simulated
async def test_a_crash_is_balanced_within_a_ttl_and_2_s(world, ttl, phase, silently):
    victim, *others = await members_of(world, await settled(world), ttl=ttl)
    await sleep(phase * ttl)
    stops = [member.stops for member in others]
    victim.process.kill(silently)
    await sleep(ttl + 2)
    assert sizes(others) == [6, 6]
    assert [member.stops for member in others] == stops


@simulated
async def test_a_member_that_dies_as_it_plans_is_replaced(world):
    topology = await settled(world)
    members = await members_of(world, topology)
    joiner = Member(world, topology)

    def kill_with_the_turn(server, process, keys):
        if keys and b"\0shards:" in keys[0] and process is joiner.process:
            world.scheduler.call_later(0, process.kill)

    topology.primary.script_watchers.append(kill_with_the_turn)
    await until(lambda: not joiner.process.alive)
    await sleep(10 + 2)
    assert sizes(members) == [4, 4, 4]


# Without the last member, the first two would be more even if they swapped a shard.
DIFFERING = [["a", "b"], ["a", "b", "c", "d", "e", "f"], ["c", "d", "e", "f"]]


@pytest.mark.parametrize("lists", [(13, 13, 13), DIFFERING], ids=["equal", "differing"])
@pytest.mark.parametrize("data", ["flushed", "empty", "whole", "with a member that has left"])
@simulated
async def test_owners_keep_their_shards_through_a_restart_or_a_flush(world, lists, data):
    topology = await settled(world)
    server = topology.primary
    *members, leaver = await members_of(world, topology, [*lists, lists[1]])
    stale = server.save()
    leaver.leave()
    await sleep(1)
    before = states(members)
    if data == "flushed":
        server.call("FLUSHALL")
    else:
        saved = {"empty": None, "whole": server.save()}.get(data, stale)
        server.stop()
        await sleep(3.9 if data != "with a member that has left" else 0.1)
        server.start(saved)
    await sleep(40)
    assert states(members) == before


@pytest.mark.parametrize("kind", WITH_REPLICAS)
@pytest.mark.parametrize("is_planned", [False, True])
@simulated
async def test_owners_keep_their_shards_through_a_failover(world, kind, is_planned):
    topology = await settled(world, kind)
    members = await members_of(world, topology)
    before = states(members)
    if is_planned:
        await switch_over(topology)
    else:
        shard_of(topology).primary.stop()
        await sleep(2)
        await promote(topology)
    await sleep(30)
    assert states(members) == before
    members.append(Member(world, topology))
    await sleep(2)
    assert sizes(members) == [3, 3, 3, 3]


@simulated
async def test_an_owner_whose_loop_is_blocked_keeps_its_shards(world):
    members = await members_of(world, await settled(world))
    before = states(members)
    members[0].process.block(25)
    await sleep(50)
    assert states(members) == before


@simulated
async def test_an_idle_member_beats_no_more_often_in_a_crowd(world):
    topology, beats = await settled(world), []

    def note_beat(server, process, keys):
        if keys and b"\0shards:" in keys[0] and process is first.process:
            beats.append(world.now())

    async def beats_in_a_while():
        await sleep(3)
        beats.clear()
        await sleep(21)
        return len(beats)

    first = Member(world, topology)
    topology.primary.script_watchers.append(note_beat)
    alone = await beats_in_a_while()
    for _ in range(15):
        Member(world, topology)
    assert await beats_in_a_while() == alone == 8


SHARDED = {
    "topology": "single",
    "kinds": ["crash"],
    "gap": 3,
    "ttl": 2,
    "workloads": ["lock"],
    "shard_lists": 2,
    "config": Config(),
    "local": False,
    "longer_ttl": None,
    "through_redis_py": False,
}
PLANTED = {
    "a lock for each list": (
        OVERLAP,
        ("_api/sharding.py", '{self.name}:{shard}"', '{self.name}:{shard}:{len(self._shards)}"'),
    ),
    "the dead stay on the roster": (
        UNBALANCED,
        (  # They get a new life. With none, the living would beat without rest, which is slow.
            "_redis/lua/roster.lua",
            "do strike_out(id) end",
            "do redis.call('ZADD', ends_key, text(now + life), id) end",
        ),
    ),
    "shares may differ by two": (
        UNBALANCED,
        ("_redis/shards/balance.py", "self._loads[giver] - 2", "self._loads[giver] - 3"),
    ),
}
FOUND_AT = {"shares may differ by two": 5}  # where a search begins, to save time


@pytest.mark.parametrize("bug", PLANTED)
def test_the_adversary_finds_a_planted_bug_in_a_run_that_is_clean_without_it(bug):
    (kind, patch), first_seed = PLANTED[bug], FOUND_AT.get(bug, 0)
    for seed in range(first_seed, first_seed + 30):
        plan = replace(plan_of(seed), **SHARDED)
        found = simulate(load(None, (patch,)), seed, plan, 5).violations
        if any(each.kind == kind for each in found):
            assert simulate(load(None, ()), seed, plan, 5).violations == []
            return
    pytest.fail(f"no run had the violation {kind!r}")
