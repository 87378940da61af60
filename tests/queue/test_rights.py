"""The commands that docs/keys.md lists are the ones in use, and the optional ones are optional."""

import asyncio
import re

import pytest

from asynclock import Lock, LockTimeout, LockUnavailable, RWLock, Semaphore, Store
from tests.queue.processes import ROOT
from tests.support.actors import cycle, soon
from tests.support.observing import calls, warned
from tests.support.scripted import LOCK, RENEWALS
from tests.support.steps import APP, join_queue, lost
from tests.support.waiting import eventually, queued

PAGE = (ROOT / "docs/keys.md").read_text().partition("## ACL")[2]
REQUIRED = set(re.search(r"narrowest set of commands is: `(.+?)`", PAGE, re.DOTALL)[1].split())
OPTIONAL = {name.replace("\\", "") for name in re.findall(r"(?m)^\| `(\S+)` \|", PAGE)}
FIRST_RELEASES = (
    "evalsha eval script|load subscribe publish pubsub|numsub info wait time type exists del get"
    " set pttl pexpire pexpireat hget hset hdel hlen hvals zadd zrem zscore zrange zrangebyscore"
    " zremrangebyscore"
)

evicting = pytest.mark.server("--maxmemory", "64mb", "--maxmemory-policy", "volatile-lru")


def allow(server, commands):
    rules = ["on", ">secret", "~asynclock:*", "resetchannels", "&asynclock:*", "-@all"]
    server.admin.execute_command("ACL", "SETUSER", "app", *rules, *(f"+{c}" for c in commands))


def store(server, **options):
    return Store(server.client(**APP), **options)


def without(server, *commands):
    allow(server, (REQUIRED | OPTIONAL) - set(commands))


def denied(server):
    entries = server.admin.execute_command("ACL", "LOG", 100)
    return {entry[entry.index("object") + 1] for entry in entries}


async def use_everything(server):
    ours, theirs = (store(server, restart_grace=0) for _ in range(2))
    rw = RWLock(ours, "name", ttl=2)
    readers = await asyncio.gather(*(rw.read().acquire() for _ in range(100)))
    writers = asyncio.gather(*(cycle(Lock(theirs, "name", ttl=2)) for _ in range(150)))
    await queued(rw, 150)
    await eventually(lambda: server.admin.exists(RENEWALS))
    with pytest.raises(LockTimeout):
        await Lock(ours, "name", wait=0).acquire()
    assert await rw.revoke()
    await asyncio.gather(*map(lost, readers))
    assert len(set(await soon(writers))) == 150

    semaphore = Semaphore(ours, "name", 3, permits=2, ttl=2)
    lease = await semaphore.resume(await (await semaphore.acquire()).detach())
    waiter = await join_queue(Semaphore(theirs, "name", 3, permits=2, ttl=2))
    await lease.release()
    await (await soon(waiter)).release()

    server.admin.rpush(LOCK, "a list")
    with pytest.raises(ValueError, match=r"another type \(list\)"):
        await cycle(rw.write())
    server.admin.delete(LOCK)
    return ours


async def test_the_listed_commands_are_exactly_those_in_use(server):
    server.add_replica()
    without(server)
    server.admin.config_resetstat()
    assert [each async for each in (await use_everything(server)).locks()] == []
    assert denied(server) == set()
    ran = {name.removeprefix("cmdstat_") for name in server.admin.info("commandstats")}
    # Before Redis 7, statistics are not kept by subcommand.
    assert [c for c in REQUIRED | OPTIONAL if not {c, c.partition("|")[0]} & ran] == []


@pytest.mark.parametrize(
    "commands",
    [
        pytest.param(REQUIRED | {"info"}, id="narrowest with info"),
        pytest.param(REQUIRED | {"wait"}, id="narrowest with wait"),
        pytest.param(FIRST_RELEASES.split(), id="first release's", marks=evicting),
    ],
)
async def test_everything_works_with_the_narrowest_rights(server, commands):
    allow(server, commands)
    await use_everything(server)


async def test_the_documented_rule_denies_nothing_but_config(server):
    rules = re.search(r"ACL SETUSER locks on >password (.+)", PAGE)[1].split()
    server.admin.execute_command("ACL", "SETUSER", "app", "on", ">secret", *rules)
    await use_everything(server)
    assert denied(server) - {"client"} in ({"config|get"}, {"config"})  # 6.2 has no subcommands


async def test_without_info_and_wait_only_replicas_0_is_granted(server):
    without(server, "info", "wait")
    with pytest.raises(LockUnavailable, match="replicas=0"):
        await cycle(Lock(store(server), "name", wait=0))
    assert await cycle(Lock(store(server, replicas=0), "name", wait=0))


async def test_without_wait_a_lease_beside_a_replica_is_short(server):
    server.add_replica()
    without(server, "wait")
    async with Lock(store(server), "name", ttl=60) as lease:
        assert 0 < lease.remaining < 3
    with pytest.raises(LockUnavailable, match="WAIT"):
        await cycle(Lock(store(server, replicas=1), "name", wait=0))


async def test_without_client_info_a_young_local_server_is_waited_out(server):
    without(server, "client|info")
    with pytest.raises(LockUnavailable, match="restart_grace=0"):
        await cycle(Lock(store(server), "name", ttl=60, wait=0))


async def test_without_subscribe_waiters_poll_and_one_warning_says_so(server, caplog):
    without(server, "subscribe")
    async with Lock(store(server), "name", ttl=90):
        caplog.clear()
        waiter = await join_queue(Lock(store(server), "name", ttl=90))
    await (await soon(waiter)).release()
    assert len(warned(caplog, "waiters poll")) == 1


async def test_without_publish_a_waiter_enters_at_its_next_renewal(server):
    without(server, "publish")
    async with Lock(store(server), "name", ttl=90):
        waiter = await join_queue(Lock(store(server), "name", ttl=3))
    await (await soon(waiter)).release()
    assert denied(server) == {"publish"}


@pytest.mark.parametrize("command", ["script|exists", "script|load"])
async def test_without_a_script_command_scripts_still_get_there(server, command):
    without(server, command)
    for _ in range(2):
        await cycle(Lock(store(server), "name", wait=0))
    assert bool(calls(server.admin, "eval")) == (command == "script|load")


async def test_without_scan_locks_cannot_be_listed(server):
    without(server, "scan")
    with pytest.raises(LockUnavailable, match="scan"):
        await anext(store(server).locks())
