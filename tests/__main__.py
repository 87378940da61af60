"""Runs the whole suite in as little time as two cores allow: `python -m tests`.

Most tests use real servers and mostly wait, so many run at once. Those that start crowds of
processes would starve the leases of the others, and get steps of their own. Those that only compute
cannot be disturbed, so they run beside all the steps, on whatever CPU is left over.
"""

import os
import subprocess
import sys
import tempfile

from verify.rig.servers import Child

COMPUTING = ["tests/simulation", "tests/typing"]
CROWDED = {"tests/servers": 6, "tests/measuring": 5}  # with the number of workers for each
ORDINARY = [f"--ignore={folder}" for folder in [*COMPUTING, *CROWDED]]


def pytest(workers, *tests):
    options = ["-q", "-n", str(workers), "--dist=worksteal", *sys.argv[1:]]
    return [sys.executable, "-m", "pytest", *options, *tests]


def main():
    # Hundreds of programs are started, and each would compile the library again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryFile("w+") as output:
        # One of these tests may have to wait for its CPU until the first step is over.
        command = ["nice", "-n", "19", *pytest(2, "--timeout=600", *COMPUTING)]
        computing = Child(command, stdout=output, stderr=subprocess.STDOUT)
        steps = [pytest(10, *ORDINARY), *(pytest(n, folder) for folder, n in CROWDED.items())]
        statuses = [subprocess.call(step) for step in steps]
        statuses.append(computing.process.wait())
        computing.kill()
        output.seek(0)
        print(output.read(), end="")
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
