"""Run workers under faults, check their history, and exit with 1 on any violation."""

import gc
import itertools
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections import defaultdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from .run import run, schedule
from .scene import FAULTS
from .topologies import RUNS, TOPOLOGIES
from .worker import PEERS

Topology = StrEnum("Topology", {name: name for name in TOPOLOGIES})
FaultName = StrEnum("FaultName", {name: name for name in FAULTS})
Peer = StrEnum("Peer", {name: name for name in PEERS})
budget = None  # in a runner: the semaphore that counts the faults that are left for all runs


def prepare_runner(shared_budget):
    def end_with_parent():
        multiprocessing.parent_process().join()
        os.kill(os.getpid(), signal.SIGTERM)

    global budget
    budget = shared_budget
    # Linux shares the CPU among sessions, and each server and worker has its own. Without one,
    # the proxies would starve on a busy machine.
    os.setsid()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    threading.Thread(target=end_with_parent, daemon=True).start()


def run_within_budget(topology, seed, only, directory, peer):
    """Every run injects one fault, and more while the budget lasts. So all end together."""
    faults = schedule(topology, seed, only)
    more = itertools.takewhile(lambda _: budget.acquire(block=False), faults)
    return run(topology, seed, itertools.chain([next(faults)], more), directory, peer)


def figures(results):
    holds = [hold for result in results for hold in result.history.holds.values()]
    updates = [update for result in results for update in result.history.updates]
    refused = sum(update.value is None for update in updates)
    return {
        "faults": sum(len(result.faults) for result in results),
        "leases": len(holds),
        "updates": len(updates) - refused,
        "stale writes refused": refused,
        "ridden out": sum(result.verdict.ridden_out for result in results),
        "excused": sum(len(result.verdict.excused) for result in results),
        "violations": sum(len(result.verdict.violations) for result in results),
    }


def describe(result, violations):
    """A line for each kind of violation after each fault: the first, and how many there were."""
    alike = defaultdict(list)
    for violation in violations:
        earlier = [fault.name for fault in result.history.faults if fault.start <= violation.at]
        where = f"{result.topology}, seed {result.seed}, fault {len(earlier) - 1} {earlier[-1:]}"
        alike[where, violation.kind].append(violation)
    for (where, kind), (first, *more) in alike.items():
        others = f" (and {len(more)} more)" if more else ""
        yield f"{where}: {kind} {first.name} at {first.at:.3f}: {first.detail}{others}"


def show(report):
    console = Console(markup=False, highlight=False, soft_wrap=True, width=120)
    table = Table("", *report["figures"]["all"], box=box.MARKDOWN)
    for topology, row in report["figures"].items():
        table.add_row(topology, *(f"{figure:,}" for figure in row.values()))
    console.print(table)
    for line in report["excused"]:
        console.print(f"Excused, since the machine was busy: {line}")
    for line in report["violations"]:
        console.print(f"VIOLATION {line}")


def main(
    topology: Annotated[list[Topology] | None, typer.Option(help="Default: all.")] = None,
    faults: Annotated[int, typer.Option(min=1, help="In all. Each run has at least one.")] = 200,
    runs: Annotated[
        int | None, typer.Option(min=1, help="Of each topology, side by side. Default: 1 or 2.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the first run; the others count up.")] = 1,
    only: Annotated[list[FaultName] | None, typer.Option(help="Inject only these.")] = None,
    peer: Annotated[
        Peer, typer.Option(help="unreplicated is replicas=0, and graceless restart_grace=0.")
    ] = Peer.asynclock,
    keep: Annotated[Path | None, typer.Option(file_okay=False, help="For histories.")] = None,
    as_json: Annotated[bool, typer.Option("--json")] = False,
):
    """Run workers under a seeded schedule of faults, and check what they did."""
    usable = [name for name in TOPOLOGIES if name != "quorum" or peer == Peer.asynclock]
    usable = [name for name in usable if any(schedule(name, seed, only))]
    chosen = list(dict.fromkeys(map(str, topology or usable)))
    if unusable := set(chosen) - set(usable):
        raise typer.BadParameter(f"this --peer or --only does not apply to {', '.join(unusable)}")
    plans = [(name, seed + offset) for name in chosen for offset in range(runs or RUNS[name])]
    with tempfile.TemporaryDirectory() as scratch:
        directory = (keep or Path(scratch)).resolve()
        directory.mkdir(parents=True, exist_ok=True)
        jobs = [(*plan, list(map(str, only or ())), directory, str(peer)) for plan in plans]
        processes = multiprocessing.get_context("fork")
        shared_budget = processes.Semaphore(max(faults - len(jobs), 0))
        gc.freeze()  # A collection in a fork would copy every page that it inherits.
        with processes.Pool(len(jobs), prepare_runner, [shared_budget]) as pool:
            results = pool.starmap(run_within_budget, jobs, chunksize=1)
            pool.close()  # since an idle runner may miss the signal that would terminate it
            pool.join()
    columns = {name: figures([r for r in results if r.topology == name]) for name in chosen}
    report = {
        "figures": {**columns, "all": figures(results)},
        "excused": [line for r in results for line in describe(r, r.verdict.excused)],
        "violations": [line for r in results for line in describe(r, r.verdict.violations)],
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        show(report)
    raise typer.Exit(1 if report["violations"] else 0)


if __name__ == "__main__":
    typer.run(main)
