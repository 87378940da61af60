import os

import pytest

from tests.manual.test_packaging import ROOT, python


@pytest.fixture
def environment(server):
    return {**os.environ, "REDIS_URL": server.url}


@pytest.fixture
def run(environment):
    """Runs a program of docs/examples, and returns the lines that it printed."""

    def run(example, *arguments):
        result = python(
            "-W", "error", ROOT / "docs/examples" / example, *arguments, env=environment
        )
        assert "Traceback" not in result.stderr
        return result.stdout.splitlines()

    return run
