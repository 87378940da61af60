"""Runs the rows of the two tables, speed and load."""

import time

from benchmarks import services, speed
from benchmarks.load import rows as load
from benchmarks.session import Session
from benchmarks.workers import Failed

TABLES = {
    table: {row.__name__.replace("_", "-"): row for row in module.ROWS}
    for table, module in (("speed", speed), ("load", load))
}
ROWS = {name: (table, row) for table, rows in TABLES.items() for name, row in rows.items()}


def run(chosen, rounds, scale, many, track):
    """Measure the named rows and tables. A row that fails has an `error`, and the others run."""
    names = dict.fromkeys(name for each in chosen for name in TABLES.get(each, [each]))
    with services.redis() as setup:
        machine = services.describe(setup.address)
    results = []
    for name in track(list(names)):
        table, row = ROWS[name]
        began = time.monotonic()
        with services.new_redis() as server:
            session = Session(server, services.setup_for(server), rounds, scale, many)
            try:
                title, lines = row(session)
                result = {"workload": title, "lines": lines, "runs": session.runs}
            except Failed as error:
                result = {"error": str(error)}
        results.append({"row": name, "table": table, "took": time.monotonic() - began, **result})
    return {"machine": machine, "rounds": rounds, "scale": scale, "rows": results}
