import subprocess

import pytest

from tests.queue.processes import ROOT

FIRST_RELEASE = "ee1dc4a"


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    """A folder with the package as it was first released, from git's history."""
    command = ["git", "archive", FIRST_RELEASE, "asynclock"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone with commit {FIRST_RELEASE}: {archive.stderr.decode()}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder
