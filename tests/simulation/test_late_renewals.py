"""What `lease.extend()` has gained is not lost to a request or an answer that comes late."""

from asyncio import sleep

import pytest

from .scenes import Actor, settled_server
from .support import simulated, until


@pytest.mark.parametrize("arrives_at", [4, 9.9, 10.5])
@simulated
async def test_a_late_renewal_does_not_bring_back_an_earlier_max_hold(world, arrives_at):
    server = await settled_server(world)

    async def work():
        await sleep(7)
        await holder.lease.extend()
        await sleep(5)

    holder = await Actor(world, server, work, max_hold=10).inside()
    await sleep(1)
    # The next renewal is held up on its connection, and the renewer goes on with a new one.
    sockets = list(holder.process.sockets)
    for socket in sockets:
        socket.outgoing.delay = arrives_at - 2.4
    world.network.unevenness = 0
    rival = await Actor(world, server).inside()
    assert not holder.valid, f"two holders after {rival.entered - holder.entered:.1f} s"
    assert holder.error is None


@pytest.mark.parametrize("blocked_for", [0, 2])
@pytest.mark.parametrize("names", [["a"], ["a", "b"]])
@simulated
async def test_extend_gives_a_whole_max_hold_after_a_slow_start(world, names, blocked_for):
    """The event loop stands still while the answer that completes the lease is on its way."""
    server = await settled_server(world)

    def make(store, _, **options):
        if len(names) == 1:
            return world.api.Lock(store, names[0], **options)
        return world.api.MultiLock(store, names, **options)

    def is_complete():
        records = [server.call("GET", f"asynclock:{name}") for name in names]
        return all(records) and len({record.split()[3] for record in records}) == 1

    async def work():
        await sleep(1)
        for _ in range(3):
            await holder.lease.extend()
            await sleep(8)

    holder = Actor(world, server, work, make, max_hold=10)
    await until(is_complete, step=0.0001)
    holder.process.block(blocked_for)
    await holder.done()
    assert holder.error is None


@pytest.mark.parametrize("delay", [4, 12.5])
@simulated
async def test_a_waiters_late_request_does_not_bring_back_an_earlier_max_hold(world, delay):
    server = await settled_server(world)
    await Actor(world, server, lambda: sleep(4)).inside()

    async def work():
        await sleep(7)
        await holder.lease.extend()
        await sleep(5)

    holder = Actor(world, server, work, max_hold=10)
    await sleep(0.5)
    world.network.unevenness = 0
    for socket in holder.process.sockets:
        socket.outgoing.delay = delay
    await holder.inside()
    rival = await Actor(world, server).inside()
    assert not holder.valid, f"two holders after {rival.entered - holder.entered:.1f} s"
    assert holder.error is None
