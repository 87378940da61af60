"""The benchmark runs, and its checks can fail. Nothing here asserts a speed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchmarks import compare, contenders, contention, lines, node, probes, rows, services, tables
from benchmarks.__main__ import app
from benchmarks.contention import Tally, Workload
from benchmarks.load import crowds, gauges
from benchmarks.maintenance import run as maintenance
from benchmarks.maintenance import site
from benchmarks.workers import Failed
from tests.measuring.broken_locks import (
    lock_of_one_process,
    no_lock,
    one_permit_too_many,
    writers_ignore_readers,
)
from verify.rig.servers import Server

ROOT = Path(__file__).parents[2]
CHEAP_FORKS = Path(__file__).with_name("cheap_forks")
NO_SERVER = contenders.Setup("", "", borrowed=False)


@pytest.fixture(autouse=True)
def no_pause_on_new_servers(monkeypatch):
    monkeypatch.setenv("ASYNCLOCK_RESTART_GRACE", "0")


def benchmark(*args, status=0):
    command = [sys.executable, "-m", "benchmarks", *map(str, args)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(CHEAP_FORKS)])}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def report(*args):
    """It starts no process, so it needs none of its own."""
    done = CliRunner().invoke(app, ["report", *map(str, args)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


@pytest.mark.parametrize(
    ("broken", "workload"),
    [
        (no_lock, Workload(tasks=2, hold=0, seconds=0.05)),
        (no_lock, Workload(tasks=2, hold=0.01, seconds=0.1, threads=True)),
        (lock_of_one_process, Workload(processes=2, hold=0.01, seconds=0.5)),
        (one_permit_too_many, Workload(tasks=8, hold=0, limit=3, seconds=0.05)),
        (writers_ignore_readers, Workload(tasks=8, hold=0, limit=8, reads=0.5, seconds=0.05)),
    ],
)
def test_a_lock_that_does_not_exclude_is_caught(broken, workload):
    with pytest.raises(Failed, match="exclusion was broken"):
        contention.run(broken, NO_SERVER, workload)


def test_takeover_catches_a_waiter_that_does_not_wait(monkeypatch):
    monkeypatch.setattr(probes, "SETTLE", 1)
    with pytest.raises(Failed, match="exclusion was broken"):
        probes.takeover(no_lock, NO_SERVER)


def test_figures_count_a_starved_task():
    busy, starved = Tally(acquisitions=4, held=1, waits=[0.1] * 4), Tally(waits=[2])
    assert contention.summarise([busy, starved], Workload(tasks=2, seconds=2)) == {
        "throughput": 2,
        "wait_p50": 0.1,
        "wait_p99": 2,
        "wait_max": 2,
        "fairness": 0.5,
        "utilisation": 0.5,
    }


def test_a_target_is_met_or_missed_by_its_figures():
    slow, fast = {"throughput": 10}, {"throughput": 30}
    assert lines.faster("peer", fast, slow, 3)["met"] is True
    assert lines.faster("peer", fast, slow, 3.1)["met"] is False


def test_turns_noted_by_a_worker_are_counted_and_checked():
    first = contention.tally_of(0, [(1, 2, 3), (9, 11, 12), (12, None, None)], 10, 20)
    assert (first.acquisitions, first.waits, first.held) == (1, [1, 8], 1)
    inside_too = [(10, 11.5, 13)]
    elsewhere, intruder = (contention.tally_of(name, inside_too, 10, 20) for name in (1, 0))
    assert contention.summarise([first, elsewhere], Workload(seconds=10))["throughput"] == 0.2
    with pytest.raises(Failed, match="exclusion was broken"):
        contention.summarise([first, intruder], Workload(seconds=10))


def test_a_slow_script_is_seen():
    spin = """
    local function now() local t = redis.call('TIME') return t[1] + t[2] / 1e6 end
    local began = now() while now() < began + 0.02 do end
    """
    with Server() as server, gauges.scripts_run(server) as scripts:
        server.admin.eval(spin, 0, b"\xff")
    assert scripts.calls == len(scripts.slow) == 1
    assert scripts.slow[0] >= 0.019


def test_leases_that_bystanders_lose_are_counted():
    with Server() as server, crowds.bystanders(services.setup_for(server)) as bystanders:
        assert server.admin.delete("asynclock:bystander3", "asynclock:bystander7") == 2
        bystanders.send("count")
        assert bystanders.receive() == 2


@pytest.mark.parametrize("table", rows.TABLES)
def test_every_row_is_measured(table, tmp_path):
    saved = tmp_path / "rows.json"
    options = ["--only", table, "--rounds=1", "--scale=0.04", "--many=20", "--json"]
    saved.write_text(benchmark(*options).stdout)
    measured = json.loads(saved.read_text())["rows"]
    assert [row["row"] for row in measured if row["lines"]] == list(rows.TABLES[table])
    shown = report(saved, "--markdown", "--plots", tmp_path)
    assert all(f"| {row['workload']} " in shown for row in measured)
    assert "Verdict" not in shown
    assert "Verdict" in report(saved, "--verdicts")
    assert (tmp_path / "load.png").exists() == (table == "load")


def test_a_borrowed_server_keeps_its_data_and_its_password(tmp_path):
    with Server("--requirepass", "s3cret") as server:
        server.admin.set("asynclock:theirs", "kept")
        url = server.url.replace("//", "//:s3cret@")
        options = ["--rounds=1", "--seconds=0.05", "--processes=2", "--tasks=2", "--names=2"]
        done = benchmark("compare", "--url", url, *options, "--json", "--plots", tmp_path)
        assert server.admin.keys() == ["asynclock:theirs"]
        assert server.admin.info("commandstats")["cmdstat_set"]["calls"] > 1
        refused = benchmark("compare", "--url", url.replace("s3cret", "s3cret2"), status=1)
        malformed = benchmark("compare", "--url", url.replace("s3cret@", "s3cret/@"), status=2)
    (scenario,) = json.loads(done.stdout)["scenarios"]
    assert list(scenario["figures"]) == [
        name for name in contenders.ON_REDIS if not services.missing(name)
    ]
    assert (tmp_path / "custom.png").read_bytes().startswith(b"\x89PNG")
    assert refused.stderr.startswith("Error: ")
    assert not any("s3cret" in each.stdout + each.stderr for each in (done, refused, malformed))


def test_node_is_skipped_where_there_is_none(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "Node is not installed" in services.missing(node.NAME)


def test_delay_and_takeover_run_and_an_absent_server_is_skipped(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(services, "ZOOKEEPER_JAR", tmp_path / "absent.jar")
    delayed = compare.Scenario("delay", Workload(seconds=0.1), delay=0.001)
    scenarios = [delayed, compare.Scenario("takeover")]
    results = compare.run(scenarios, ["asynclock", "zookeeper"], 1, None, iter)
    tables.show(results, markdown=False)
    assert tables.failures(results) == []
    assert results["scenarios"][0]["figures"]["asynclock"]["throughput"] <= 1 / delayed.delay
    assert results["scenarios"][1]["figures"]["asynclock"]["takeover"] > 0
    assert "Skipped zookeeper: ZooKeeper is not installed" in capsys.readouterr().out


def test_the_production_scenario_runs_a_command_in_each_body():
    options = ["--only=production", "--rounds=1", "--seconds=0.1", "--json"]
    options += [f"--contender={name}" for name in ("asynclock", "redis-py", "set-nx")]
    (scenario,) = json.loads(benchmark("compare", *options).stdout)["scenarios"]
    assert list(scenario["figures"]) == ["asynclock", "redis-py"]
    assert scenario["workload"]["command"]


def test_a_body_with_a_command_runs_it_on_the_server_of_the_locks(server):
    workload = Workload(seconds=0.1, command=True)
    contention.run(contenders.redis_py, services.setup_for(server), workload)
    (counter,) = server.admin.keys("*:count")
    assert int(server.admin.get(counter)) > 0


def test_blocked_time_failures_and_double_grants_are_counted():
    quick, slow, also_slow, refused = (0, 0.1, True), (1, 3, True), (2, 4, False), (9, 9, False)
    lost, intrusions = (
        {"early": 5, "late": 7},
        [("early", 6), ("late", 6), ("kept", 1), ("kept", 2)],
    )
    figures = site.summarise([quick, slow, also_slow, refused], [refused], 0.01, lost, intrusions)
    assert figures["blocked"] == pytest.approx(3.05)
    assert [figures[key] for key in ("lost", "doubled", "failed", "requests")] == [2, 2, 3, 5]


@pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")
def test_every_maintenance_operation_is_measured(tmp_path):
    saved = tmp_path / "maintenance.json"
    saved.write_text(benchmark("maintenance", "--scale=0.02", "--jobs=12", "--json").stdout)
    measured = {row["row"]: row for row in json.loads(saved.read_text())["operations"]}
    assert list(measured) == list(maintenance.ROWS)
    assert all(list(row["figures"]) == ["asynclock", "redis-py"] for row in measured.values())
    assert measured["restart"]["figures"]["redis-py"]["lost"] == site.HOLDERS
    assert measured["restart"]["figures"]["asynclock"]["blocked"] > 1
    assert measured["nothing"]["figures"]["asynclock"]["lost"] == 0
    shown = report(saved, "--markdown")
    assert all(f"| {row['title']} " in shown for row in measured.values())
