"""`ls`, `show` and `revoke`."""

import asyncio
import json
import os
import re
import socket
import sys

import pytest

from asynclock import Election, Lock, LockLost, RWLock, Semaphore, Store
from tests.cli.support import LOST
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


async def test_an_empty_prefix_in_the_environment_is_the_empty_prefix(cli, redis):
    await redis.set("job", "another library's token", ex=60)
    assert (
        cli("run", "job", "--wait=0", "--", "true", env={"ASYNCLOCK_PREFIX": ""}).returncode == 75
    )


async def test_ls_tells_no_match_from_no_locks(cli, redis):
    async with Lock(redis, "order:42", ttl=60):
        assert re.fullmatch(r"none match 'order'.*'order\*'\n", cli("ls", "order").stdout)


async def test_ls_keeps_our_locks_apart_from_keys_that_only_might_be_locks(cli, redis):
    await redis.set("their-lock", "token")
    await redis.set("cache:page", "html", ex=60)
    await redis.rpush("list", "item")
    async with Lock(Store(redis, prefix=""), "job", ttl=60):
        ours, others = cli("ls", "--prefix", "").stdout.split("\n\n")
    assert [line.split()[0] for line in ours.splitlines()] == ["NAME", "job"]
    note, *rows = others.splitlines()
    assert "only might be" in note
    assert [row.split()[0] for row in rows] == ["KEY", "cache:page", "their-lock"]
    assert rows[-1].endswith("no limit")


async def test_ls_names_a_deadlock_across_processes(cli, redis):
    program = """
import asyncio, os, asynclock, redis.asyncio
async def main():
    client = redis.asyncio.Redis.from_url(os.environ["REDIS_URL"])
    async with asynclock.Lock(client, "b"), asynclock.Lock(client, "a", label="theirs"):
        pass
asyncio.run(main())
"""
    a, b = Lock(redis, "a", ttl=60), Lock(redis, "b", ttl=60, label="ours")

    async def cross():
        async with a:
            other.set_result(cli.start(command=[sys.executable, "-c", program]))
            await queued(a, 1)
            assert "deadlock" not in cli("ls").stdout
            await b.acquire()

    other = asyncio.Future()
    crossing = asyncio.create_task(cross())
    await queued(b, 1)
    text, report = cli("ls").stdout, cli("ls", "--json")
    crossing.cancel()
    await asyncio.wait([crossing])
    (line,) = re.findall(r"^deadlock: .*", text, re.MULTILINE)
    assert re.search(rf"'ours' [^;]*:{os.getpid()}'\) holds 'a' and waits for 'b'", line)
    assert re.search(rf"'theirs' [^;]*:{other.result().pid}'\) holds 'b' and waits for 'a'", line)
    assert report.stderr == f"asynclock: {line}\n"
    assert len(json.loads(report.stdout)) == 2


async def test_a_run_shows_its_label_and_permits_and_is_revoked_by_its_fence(cli, redis):
    async with Semaphore(redis, "job", 4, ttl=60) as ours:
        process, _ = cli.hold("--limit", 4, "--permits", 2, "--label", "nightly", roles=["polite"])
        assert "3/4 permits" in cli("ls").stdout
        assert re.search(r"PERMITS +LABEL *\n.* 1 +- *\n.* 2 +nightly", cli("show", "job").stdout)
        fence = cli.json("show", "job")["holders"][1]["fence"]
        miss = cli("revoke", "job", "--fence", fence + 1)
        assert (miss.returncode, miss.stdout) == (1, f"job: not held under fence {fence + 1}\n")
        hit = cli("revoke", "job", "--fence", fence)
        assert hit.stdout == f"job: revoked from {socket.gethostname()}:{process.pid}\n"
        assert process.wait() == LOST
        assert [each["fence"] for each in cli.json("show", "job")["holders"]] == [ours.fence]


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
    election = Election(redis, HOSTILE, candidate=HOSTILE, label=HOSTILE, ttl=60)
    leader = asyncio.create_task(election.run(lambda _: asyncio.Future()), name=HOSTILE)
    await eventually(election.leader)
    (holder,) = cli.json("show", HOSTILE)["holders"]
    assert holder["host"] == holder["candidate"] == holder["label"] == HOSTILE
    busy = cli("run", HOSTILE, "--wait", 0, "--", "true").stderr
    ls, show, revoke = cli("ls"), cli("show", HOSTILE), cli("revoke", HOSTILE)
    leader.cancel()
    await asyncio.wait([leader])
    texts = (busy, ls.stdout, show.stdout, revoke.stdout)
    assert [text.count(SPELT) for text in texts] == [4, 3, 5, 2]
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
