"""Each rule of the grace period is needed.

A story stages the one race that its rule prevents, within the conditions of one holder. It is told
twice: the library has one holder in it, and a copy without that rule has two.
"""

from asyncio import sleep

import pytest

from verify.simulate.bugs import WITHOUT_A_RULE, patches_of
from verify.simulate.library import load
from verify.simulate.topologies import DISAGREEMENT
from verify.simulate.world import World

from .scenes import FOREVER, KEY, Actor, Traffic, briefly, settled, use_once
from .support import until

STORIES = {}


def shows(*bugs):
    def register(story):
        STORIES.update(dict.fromkeys(bugs, story))
        return story

    return register


class Stage:
    """An address that leads to `first`, and that the story moves by hand."""

    name = "address"

    def __init__(self, world):
        self.world = world
        self.first = self._target = world.server()
        self._lagging = {}  # the server that each process is still led to, and until when
        world.network.addresses[self.name] = self._look_up

    def deployment(self):
        return self.world.deployments.one_address(self.name)

    def move(self, server=None, lagging=()):
        """By default to a new, empty server. The `lagging` find it moved as late as they may."""
        until = self.world.now() + DISAGREEMENT
        self._lagging |= {each.process: (self._target, until) for each in lagging}
        self._target = server or self.world.server()
        return self._target

    def lead(self, who, server, seconds):
        self._lagging[who.process] = (server, self.world.now() + seconds)

    def _look_up(self, process):
        server, until = self._lagging.get(process, (None, 0))
        return server if self.world.now() < until else self._target

    def actor(self, **options):
        return Actor(self.world, self, **options)

    async def traffic(self, beside=None, **options):
        """It keeps its store's confirmation fresh, and soon meets a new primary."""
        traffic = Traffic(self.world, self, beside=beside, **options)
        await sleep(1)
        return traffic

    def cut(self, who, server, seconds=FOREVER):
        self.world.network.partition(who.process, server, seconds)

    def reset(self, who):
        for socket in list(who.process.sockets):
            socket.reset()

    async def two_hold(self, one, other, within=20):
        """Whether both leases are ever valid at the moment when the later is entered."""
        await until(lambda: one.entered and other.entered, at_most=within)
        return bool(one.entered and other.entered and one.valid and other.valid)


# The plain rule


@shows("grace-ignores-lag", "deadline-ignores-confirmation")
async def a_holder_is_led_to_the_old_primary_for_2_s_more(stage):
    holder = await stage.actor(ttl=5).inside()
    await stage.traffic(beside=holder, ttl=5)
    stage.cut(holder, stage.move(lagging=[holder]))
    return await stage.two_hold(holder, stage.actor(ttl=5))


@shows("confirmation-from-answer")
async def its_last_confirmations_are_answered_late(stage):
    holder = await stage.actor(ttl=5).inside()
    await stage.traffic(beside=holder, ttl=5)
    stage.cut(holder, stage.move(lagging=[holder]))
    rival = stage.actor(ttl=5)
    await sleep(1)
    stage.world.network.route(stage.first, holder.process).delay = 0.8
    for socket in holder.process.sockets:  # only new connections are slow
        socket.incoming.delay = -0.8
    return await stage.two_hold(holder, rival)


@shows("grant-on-old-confirmation")
async def the_claim_that_a_holder_left_behind_expires(stage):
    holder = await stage.actor().inside()
    waiter = stage.actor()
    await stage.traffic(beside=waiter)
    await sleep(0.9)  # the holder is about to renew
    stage.cut(holder, stage.first)
    stage.cut(waiter, stage.move(lagging=[waiter]))
    return await stage.two_hold(holder, waiter)


@shows("no-read-behind-grant")
async def a_store_in_use_asks_just_after_a_flush(stage):
    holder = await stage.actor().inside()
    traffic = await stage.traffic()
    stage.first.call("FLUSHALL")
    return await stage.two_hold(holder, stage.actor(beside=traffic))


@shows("move-at-any-time")
async def a_holder_reaches_the_new_primary_as_its_claim_on_the_old_one_runs_out(stage):
    holder = await stage.actor().inside()
    waiter = stage.actor()
    await stage.traffic(beside=waiter)
    await sleep(2)
    stage.cut(holder, stage.first)
    await sleep(stage.first.call("PTTL", KEY) / 1000 - 1.95)
    stage.cut(waiter, stage.move(lagging=[waiter]))
    return await stage.two_hold(holder, waiter)


@shows("grace-from-old-connection")
async def a_slow_dial_reaches_a_restarted_server_that_the_address_returns_to(stage):
    slow = stage.actor(body=briefly, name="another")
    stage.cut(slow, stage.first, 3)
    await sleep(0.1)
    second = stage.move()
    stage.first.restart()
    holder = await stage.actor().inside()
    await sleep(3)
    stage.cut(holder, stage.move(stage.first))
    stage.cut(slow, second)
    return await stage.two_hold(holder, stage.actor())


@shows("gate-open-for-every-ttl")
async def a_store_takes_a_short_lock_and_then_a_long_one(stage):
    holder = await stage.actor(ttl=30).inside()
    stage.cut(holder, stage.first)
    stage.first.restart()
    short = await stage.actor(name="another", ttl=1).inside()
    return await stage.two_hold(holder, stage.actor(beside=short, ttl=30), within=40)


# Ending the grace period early


@shows("seal-leaves-roster-open")
async def a_new_process_is_led_to_the_sealed_primary(stage):
    traffic = await stage.traffic()
    second = stage.move()
    await sleep(1.2)
    late = stage.actor()
    stage.lead(late, stage.first, 0.8)
    stage.cut(late, second)
    await sleep(0.1)
    return await stage.two_hold(late, stage.actor(beside=traffic))


@shows("seal-twice")
async def a_store_ends_one_grace_period_never_hears_so_and_meets_a_third_primary(stage):
    traffic, ended = await stage.traffic(), []
    second = stage.move()

    def lose_the_reply(server, process, keys):
        record = server.keyspace.values.get(keys[0], {}) if b"\0server" in keys[0] else {}
        if b"record" in record and b'"excused":[0,0]' not in record[b"record"] and not ended:
            ended.append(True)
            stage.cut(traffic, second)
            for socket in [each for each in process.sockets if each.server is second]:
                socket.reset()

    second.script_watchers.append(lose_the_reply)
    await until(lambda: ended)
    holder = await stage.actor().inside()
    stage.cut(holder, stage.move())
    await sleep(1)
    return await stage.two_hold(holder, stage.actor())


@shows("old-epoch-never-opened")
async def the_address_moves_on_from_a_primary_that_is_still_in_its_grace_period(stage):
    holder = await stage.actor().inside()
    stage.cut(holder, stage.move())
    rival = stage.actor()
    await sleep(2.1)
    stage.cut(holder, stage.move())
    return await stage.two_hold(holder, rival)


@shows("old-epoch-long-gone")
async def a_store_misses_a_whole_primary_and_seals_the_one_before_it(stage):
    traffic = await stage.traffic()
    stage.cut(traffic, stage.move())
    holder = await stage.actor().inside()
    stage.cut(holder, stage.move())
    await sleep(2)
    return await stage.two_hold(holder, stage.actor())


@shows("one-id-for-all-visits")
async def a_store_checks_in_is_led_back_and_takes_a_lock(stage):
    wanderer, sealer = await stage.traffic(), await stage.traffic()
    stage.move(lagging=[sealer])
    stage.reset(wanderer)  # so that it cannot seal the old primary
    await sleep(0.5)
    stage.lead(wanderer, stage.first, 1.5)
    stage.reset(wanderer)
    await sleep(0.5)
    holder = await stage.actor(beside=wanderer).inside()
    holder.process.pause(FOREVER)
    await sleep(2)
    return await stage.two_hold(holder, stage.actor(beside=sealer))


@shows("check-in-before-reclaim")
async def a_holder_whose_lease_is_too_short_to_move_meets_the_new_primary(stage):
    """That is a promoted replica, since it would write its claim to a server that is only new."""
    (replica := stage.world.server()).replicate(stage.first)
    await sleep(2)
    replica.replicate(None)
    holder = await stage.actor(ttl=2).inside()
    rival = stage.actor(ttl=2)
    await stage.traffic(beside=rival, ttl=2)
    stage.move(replica)
    return await stage.two_hold(holder, rival)


@shows("roster-not-inherited")
async def a_holder_moves_to_a_third_primary_before_a_lossless_switchover(stage):
    first, replica = stage.first, stage.world.server()
    replica.replicate(first)
    await sleep(2)
    holder = await stage.actor().inside()
    await stage.traffic(beside=holder)
    traffic = await stage.traffic()
    stage.move(lagging=[traffic])
    stage.reset(holder)
    stage.cut(holder, first)
    await sleep(1.5)
    first.hold_writes()
    await sleep(0.01)
    replica.replicate(None)
    first.replicate(replica)
    first.release_writes()
    stage.cut(holder, stage.move(replica, lagging=[holder]))
    await sleep(1)
    return await stage.two_hold(holder, stage.actor(beside=traffic))


def has_two_holders(story, bug):
    async def tell(world):
        stage = Stage(world)
        await use_once(world, stage)
        await sleep(52)  # which is past every grace period of these stories
        return await story(stage)

    world = World(library=load(None, patches_of(bug)))
    outcome = world.run(tell)
    assert not world.errors, "\n".join(text for _, text in world.errors)
    return outcome


def test_every_rule_has_a_story():
    assert STORIES.keys() >= WITHOUT_A_RULE.keys()


@pytest.mark.parametrize("bug", STORIES)
def test_without_it_there_are_two_holders(bug):
    assert not has_two_holders(STORIES[bug], None)
    assert has_two_holders(STORIES[bug], bug)


@pytest.mark.parametrize(
    ("bug", "is_granted"), [(None, False), ("sentinel-failover-ignored", True)]
)
def test_nothing_is_granted_while_one_sentinel_knows_of_a_failover(bug, is_granted):
    async def story(world):
        topology = await settled(world, "sentinel")
        await topology.elect_leader()
        newcomer = Actor(world, topology)
        await sleep(3)
        return newcomer.entered is not None

    assert World(library=load(None, patches_of(bug))).run(story) == is_granted
