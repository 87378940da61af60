import asyncio
import re
from pathlib import Path

import pytest

import asynclock
from asynclock import Lock, RWLock, Semaphore, Store
from tests.support.waiting import queued

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_relative_links_and_anchors_resolve():
    links = [
        (page, link)
        for page in [ROOT / "README.md", *DOCS.glob("*.md")]
        for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page))
    ]
    assert links
    assert [f"{page.name}: {link}" for page, link in links if not resolves(page, link)] == []


def test_every_public_name_is_in_the_api_page():
    mentioned = set(re.findall(r"`@?(\w+)[`(]", prose(DOCS / "api.md")))
    assert set(asynclock.__all__) - mentioned == set()


def acl_rules(narrowest):
    page = (DOCS / "keys.md").read_text()
    rules = re.search(r"ACL SETUSER locks (.+)", page)[1].split()
    if narrowest:
        commands = re.search(r"narrowest set of commands is: `(.+?)`", page, re.DOTALL)[1]
        rules += ["-@all", *(f"+{command}" for command in commands.split())]
    return rules


@pytest.mark.parametrize("narrowest", [False, True])
async def test_the_documented_acl_runs_a_contended_cycle(server, name, narrowest):
    server.add_replica()
    server.admin.execute_command("ACL", "SETUSER", "locks", *acl_rules(narrowest))
    async with (
        server.client(username="locks", password="password") as client,
        Store(client) as ours,
        Store(client) as theirs,
    ):
        for holder, waiter in [
            (Lock(ours, name), Lock(theirs, name)),
            (RWLock(ours, name).read(), RWLock(theirs, name).write()),
            (Semaphore(ours, name, 1), Semaphore(theirs, name, 1)),
        ]:
            async with holder as first:
                waiting = asyncio.create_task(waiter.acquire())
                await queued(holder, 1)
            async with await waiting as second:
                assert second.fence > first.fence

    # The library does without some commands, so only the log shows that all were allowed.
    assert server.admin.execute_command("ACL", "LOG") == []
