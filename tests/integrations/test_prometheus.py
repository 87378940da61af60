"""The recipe in the manual: its program is scraped, and has what its alerts ask for."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from asynclock import Election
from tests.support.processes import Popen
from tests.support.waiting import eventually
from verify.rig.servers import free_port

DOCS = Path(__file__).parents[2] / "docs"


async def test_the_example_serves_every_metric_and_label_that_the_alerts_use(server, redis):
    async def stuck():
        with suppress(httpx2.TransportError):
            page = (await http.get(f"http://127.0.0.1:{port}/metrics")).text
            samples[:] = [s for each in text_string_to_metric_families(page) for s in each.samples]
            return values("asynclock_oldest_hold_seconds", asynclock_kind="lock") > [0.2]

    async def stuck_after_a_loss():
        return await stuck() and values("asynclock_losses_total", asynclock_kind="election") == [1]

    def values(name, **labels):
        return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]

    port, samples = free_port(), []
    environment = {**os.environ, "REDIS_URL": server.url, "PORT": str(port)}
    program = [sys.executable, DOCS / "examples/prometheus_metrics.py"]
    with Popen(program, env=environment) as child:
        try:
            async with httpx2.AsyncClient(trust_env=False) as http:
                await eventually(stuck)
                await Election(redis, "scheduler").revoke()
                await eventually(stuck_after_a_loss)
        finally:
            child.kill()
    assert values("asynclock_leader", asynclock_name="scheduler") == [1]
    rules = re.search(r"```yaml(.+?)```", (DOCS / "telemetry.md").read_text(), re.DOTALL)[1]
    used = set(re.findall(r"asynclock_\w+", rules))
    assert used
    assert used <= {name for sample in samples for name in (sample.name, *sample.labels)}
