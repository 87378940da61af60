import os
import sys

import pytest

from tests.manual.test_packaging import ROOT, python
from tests.support.processes import Child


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


@pytest.fixture
def start(environment, stack):
    """Starts Python in docs/examples, until the test ends."""

    def start(*arguments, **options):
        child = Child(
            [sys.executable, *arguments], cwd=ROOT / "docs/examples", env=environment, **options
        )
        stack.enter_context(child.process)
        stack.callback(child.stop)
        return child

    return start
