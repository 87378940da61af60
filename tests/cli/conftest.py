import pytest

from tests.cli.support import Cli


@pytest.fixture
def cli(server, tmp_path):
    with Cli(server.url, tmp_path) as cli:
        yield cli
