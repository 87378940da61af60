"""`ls`, `show` and `revoke`."""

import asyncio
import json
import os
import socket

import pytest

from asynclock import Election, Lock, LockLost, RWLock, Semaphore, Store
from tests.support.waiting import eventually, queued

ME = f"{socket.gethostname()}:{os.getpid()}"
HOSTILE = "[bold]x[/nope] :smile: \x1b]0;title\x07\x9b2J\r\n\u202eé"
SPELT = r"[bold]x[/nope] :smile: \x1b]0;title\x07\x9b2J\r\n\u202eé"


async def test_ls_lists_each_kind_and_filters_by_pattern(cli, redis):
    long = "b" * 300
    async with (
        Lock(redis, "a:lock", ttl=60) as lease,
        Semaphore(redis, "a:pool", 3, ttl=60),
        Semaphore(redis, "a:pool", 3, ttl=60),
        RWLock(redis, long, ttl=60).read(),
    ):
        heading, *rows = (line.split() for line in cli("ls").stdout.splitlines())
        listed = cli.json("ls", "a:*")
    assert heading == ["NAME", "STATE", "HOLDER", "HELD", "LEFT", "WAITING"]
    assert [row[:-3] for row in rows] == [
        ["a:lock", "exclusive", ME],
        ["a:pool", "2/3", "permits", ME, "+1"],
        [long, "read", ME],
    ]
    assert [(each["name"], each["limit"]) for each in listed] == [("a:lock", None), ("a:pool", 3)]
    assert listed[0]["holders"][0]["fence"] == lease.fence


async def test_ls_sees_only_its_prefix(cli, redis):
    async with Lock(Store(redis, prefix="app/"), "job", ttl=60):
        assert cli("ls").stdout == "no locks are held\n"
        assert [each["name"] for each in cli.json("ls", "--prefix", "app/")] == ["job"]


async def test_watch_prints_a_json_line_for_each_refresh(cli, redis):
    process = cli.start("ls", "--watch", "--json")
    assert process.stdout.readline() == "[]\n"
    async with Lock(redis, "job", ttl=60):
        assert next(filter(None, map(json.loads, process.stdout)))[0]["name"] == "job"
    process.stdout.close()
    assert process.wait() == 1
    assert process.stderr.read() == ""


async def test_show_gives_the_holder_and_the_waiters_in_order(cli, redis):
    lock = Lock(redis, "job", ttl=60)
    async with lock as lease:
        waiters = []
        for name in ("first", "second"):
            waiters.append(asyncio.create_task(lock.acquire(), name=name))
            await queued(lock, len(waiters))
        text = cli("show", "job").stdout
        for waiter in waiters:
            waiter.cancel()
        await asyncio.wait(waiters)
    assert text.index(str(lease.fence)) < text.index("first") < text.index("second")
    assert text.count(ME) == 3


async def test_text_from_redis_is_never_markup_or_escapes(cli, redis, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: HOSTILE)
    election = Election(redis, HOSTILE, candidate=HOSTILE, ttl=60)
    leader = asyncio.create_task(election.run(lambda _: asyncio.Future()), name=HOSTILE)
    await eventually(election.leader)
    (holder,) = cli.json("show", HOSTILE)["holders"]
    assert holder["host"] == holder["candidate"] == HOSTILE
    busy = cli("run", HOSTILE, "--wait", 0, "--", "true").stderr
    ls, show, revoke = cli("ls"), cli("show", HOSTILE), cli("revoke", HOSTILE)
    leader.cancel()
    await asyncio.wait([leader])
    texts = (busy, ls.stdout, show.stdout, revoke.stdout)
    assert [text.count(SPELT) for text in texts] == [1, 2, 4, 2]
    assert all(text.replace("\n", "").isprintable() for text in texts)


async def test_a_name_that_the_output_cannot_encode_is_spelt_out(cli, redis):
    async with Lock(redis, "订单", ttl=60):
        assert r"\u8ba2\u5355" in cli("ls", env={"PYTHONIOENCODING": "ascii"}).stdout


async def test_revoke_cancels_the_holder(cli, redis):
    with pytest.raises(LockLost, match="revoked"):
        async with Lock(redis, "job", ttl=60) as lease:
            report = cli.json("revoke", "job")
            await asyncio.Future()
    assert report["revoked"] is True
    assert report["holders"][0]["fence"] == lease.fence
    again = cli("revoke", "job")
    assert (again.returncode, again.stdout) == (1, "job: not held\n")


def test_another_librarys_key_is_shown_and_left_alone(cli, server):
    server.admin.set("asynclock:job", "token")
    (holder,) = cli.json("show", "job")["holders"]
    assert (holder["mode"], holder["time_left"]) == ("foreign", None)
    assert "no limit" in cli("show", "job").stdout
    assert "left alone" in cli("revoke", "job").stdout
    assert server.admin.get("asynclock:job") == "token"
