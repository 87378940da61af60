import pytest

from asynclock import Election
from tests.support.actors import LONG


@pytest.fixture
def election(redis, name):
    return Election(redis, name, ttl=LONG)
