"""No script's work grows with the size of a queue or the number of holders.

Work is the commands that a script calls, and the items in their replies.
"""

import pytest

from tests.load.scenes import SCENES
from tests.support.scripted import Scripted

SMALL, LARGE = 300, 1500


@pytest.mark.parametrize("backed", [False, True], ids=["plain", "evicting"])
@pytest.mark.parametrize("scene", SCENES)
def test_five_times_the_claims_take_more_scripts_and_no_longer_ones(server, scene, backed):
    work = {}
    with Scripted(server) as redis:
        for size in SMALL, LARGE:
            redis.reset()
            SCENES[scene](redis, size, backed=backed)
            work[size] = redis.work
    assert max(work[LARGE]) <= 1.25 * max(work[SMALL])  # a page of HSCAN has no exact size
    assert sum(work[LARGE]) <= 1.25 * sum(work[SMALL]) * LARGE / SMALL
