"""A span processor that raises costs no lock its release, and no thread its wake-up."""

import asyncio

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from asynclock import Store, otel, sync
from tests.support.actors import LONG, cycle, soon


@pytest.fixture(params=["start wait", "end wait", "start hold", "end hold"])
def failures(request):
    class Broken(SpanProcessor):
        def on_start(self, span, parent_context=None):
            self._fail_at("start", span)

        def on_end(self, span):
            self._fail_at("end", span)

        def _fail_at(self, moment, span):
            if f"{moment} {span.name.removeprefix('asynclock.')}" == request.param:
                failures.append(span)
                raise KeyError("tenant")

    # Not added to the SDK's own list, which in its latest releases contains such errors.
    failures, provider = [], TracerProvider(shutdown_on_exit=False, active_span_processor=Broken())
    otel.instrument(tracer_provider=provider)
    yield failures
    otel.uninstrument()


async def test_a_task_enters_and_releases(lock, failures, leftovers, caplog):
    await soon(cycle(lock()))
    assert failures and not leftovers()
    assert "KeyError: 'tenant'" in caplog.text


async def test_a_thread_enters_and_releases(redis, name, failures, leftovers):
    def use():
        with sync.Lock(Store(redis), name, ttl=LONG):
            pass

    await soon(asyncio.to_thread(use))
    assert failures and not leftovers()
