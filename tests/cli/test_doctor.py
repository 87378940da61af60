"""`doctor` finds what is wrong, and its advice puts it right."""

import re
from pathlib import Path

import asynclock
from asynclock._cli import doctor
from asynclock._cli.target import Target


async def examine(url, **options):
    report = await doctor.examine(Target(urls=[url], **options))
    return {finding.check: finding for findings in report.values() for finding in findings}


def statuses(findings):
    return {check: finding.status for check, finding in findings.items() if finding.status != "ok"}


def test_the_report_gives_each_check_and_fails_only_on_a_failure(cli, server):
    result = cli("doctor")
    assert result.returncode == 0
    for check in ("round trip", "eviction", "persistence", "replicas", "rights", "lock"):
        assert re.search(rf"(ok|warn) +{check} ", result.stdout)
    server.admin.config_set("maxmemory", "100mb", "maxmemory-policy", "volatile-lru")
    result = cli("doctor")
    assert result.returncode == 1
    assert "fix: set maxmemory-policy to noeviction" in result.stdout


async def test_a_durable_replicated_server_needs_no_change(server):
    assert statuses(await examine(server.url)).keys() >= {"persistence", "replicas"}
    assert (await examine(server.url, restart_grace=0.5))["persistence"].status == "ok"
    replica = server.add_replica()
    server.admin.config_set("appendonly", "yes", "appendfsync", "always")
    assert statuses(await examine(server.url)).keys() <= {"round trip"}
    assert (await examine(server.url, replicas=0))["replicas"].status == "warn"
    assert (await examine(server.url, replicas=2))["replicas"].status == "fail"
    assert (await examine(replica.url))["replicas"].fix == "connect to its primary"


async def test_a_distant_server_gets_a_warning(proxy):
    proxy.delay(0.012)
    assert (await examine(f"redis://127.0.0.1:{proxy.port}"))["round trip"].status == "warn"


async def test_a_server_that_is_down_fails(server):
    server.kill()
    assert statuses(await examine(server.url)) == {"connection": "fail", "lock": "fail"}


async def test_the_advised_rights_are_enough(server):
    server.admin.execute_command("ACL", "SETUSER", "app", "on", ">secret", "resetchannels")
    url = f"redis://app:secret@{server.host}:{server.port}"
    for _ in ("commands", "keys and channels"):
        findings = await examine(url)
        assert findings["rights"].status == findings["lock"].status == "fail"
        server.admin.execute_command(*findings["rights"].fix.split())
    findings = await examine(url)
    assert findings["rights"].status == findings["lock"].status == "ok"
    assert all(key.endswith("\0fence") for key in server.admin.scan_iter())


async def test_rights_that_only_help_are_warnings(server):
    server.admin.execute_command("ACL", "SETUSER", "default", "resetchannels", "-@dangerous")
    findings = await examine(server.url)
    assert findings["rights"].fix == "ACL SETUSER default &asynclock:wake:* +info"
    assert findings["rights"].status == findings["eviction"].status == "warn"
    assert findings["lock"].status == "ok"


def test_every_command_of_the_scripts_is_checked():
    scripts = "".join(path.read_text() for path in Path(asynclock.__file__).parent.rglob("*.lua"))
    used = set(re.findall(r"redis\.call\(\s*'(\w+)'", scripts))
    assert "SET" in used
    assert used <= {probe.split()[0] for probe in doctor.NEEDED}
