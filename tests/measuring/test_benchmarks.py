"""The benchmark runs, and its checks can fail. Nothing here asserts a speed."""

import asyncio
import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from benchmarks import compare, contenders, contention, probes, services, tables, targets
from benchmarks.contention import Tally, Workload
from benchmarks.rig.servers import Server
from benchmarks.workers import Failed

NO_SERVER = contenders.Setup("", "", borrowed=False)


def benchmark(*args, status=0):
    command = [sys.executable, "-m", "benchmarks", *map(str, args)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def no_lock(setup):
    return lambda name, shared=False: nullcontext()


def one_permit_too_many(setup):
    permits = asyncio.Semaphore(setup.limit + 1)
    return lambda name: permits


def lock_of_one_process(setup):
    lock = asyncio.Lock()
    return lambda name: lock


def writers_ignore_readers(setup):
    writers = asyncio.Lock()
    return lambda name, shared=False: nullcontext() if shared else writers


@pytest.mark.parametrize(
    ("broken", "workload"),
    [
        (no_lock, Workload(tasks=2, hold=0, seconds=0.05)),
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
    assert targets.faster("peer", fast, slow, 3)["met"] is True
    assert targets.faster("peer", fast, slow, 3.1)["met"] is False


def test_every_target_is_measured(tmp_path):
    saved = tmp_path / "targets.json"
    saved.write_text(benchmark("--rounds=1", "--scale=0.04", "--many=100", "--json").stdout)
    rows = json.loads(saved.read_text())["rows"]
    assert [row["row"] for row in rows if row["checks"]] == list(targets.ROWS)
    assert "| 100 waiters, one name " in benchmark("report", saved, "--markdown").stdout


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
    assert list(scenario["figures"]) == list(contenders.ON_REDIS)
    assert (tmp_path / "custom.png").read_bytes().startswith(b"\x89PNG")
    assert refused.stderr.startswith("Error: ")
    assert not any("s3cret" in each.stdout + each.stderr for each in (done, refused, malformed))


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
