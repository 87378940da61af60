"""A server that is deposed and promoted again, while a connection or a dial to it lives on."""

import asyncio

from asynclock import Lock, Store
from tests.support.actors import LONG, cycle
from tests.support.waiting import eventually

PROMOTED_AGAIN = {"master_replid2": "f" * 40}


def marks(server):
    return [server.admin.get(key) for key in server.admin.keys("*\0server")]


async def test_the_wait_of_a_promoted_primary_starts_only_after_a_second_dial(server, proxy, name):
    proxy.edit_info(**PROMOTED_AGAIN)
    proxy.hold_replies()
    greeted = proxy.expect(b"INFO")
    asking = asyncio.create_task(Lock(proxy.client(), name).locked())
    await greeted
    await eventually(lambda: proxy.connections == 2)
    await asyncio.to_thread(proxy.refuse, False)  # the address no longer leads here
    proxy.release()
    await asyncio.wait([asking])
    assert "cannot reach" in str(asking.exception())
    assert not marks(server)


async def test_a_connection_from_the_earlier_term_is_dropped_although_the_mark_is_new(
    server, proxy, name
):
    lingering, other = (Store(proxy.client(), restart_grace=0) for _ in range(2))
    async with Lock(lingering, name, ttl=LONG):
        old = {client["id"] for client in server.admin.client_list("pubsub")}
        proxy.edit_info(**PROMOTED_AGAIN)
        await Lock(other, name).locked()
        assert "f" * 40 in marks(server)[0]
        await cycle(Lock(other, "another"))  # by now the old connection is due for a look
        await cycle(Lock(lingering, "another"))
        assert old.isdisjoint(client["id"] for client in server.admin.client_list("pubsub"))
