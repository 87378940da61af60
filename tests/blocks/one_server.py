"""A `server` fixture for modules with many short tests."""

import pytest

from benchmarks.rig.servers import Server


@pytest.fixture(scope="module")
def server():
    """No test here harms its server, and each has a name of its own."""
    with Server() as server:
        yield server
