"""OpenTelemetry spans and metrics for every lock in the process."""

import asyncio
from collections.abc import Callable
from contextvars import Token
from typing import cast

from ._core import clock, telemetry
from ._core.errors import LockTimeout, LockUnavailable, Loss

try:
    from opentelemetry import context, metrics, trace
except ModuleNotFoundError:
    raise ImportError(
        'asynclock.otel needs an extra: run pip install ".[otel]" in a checkout of asynclock'
    ) from None

__all__ = ["instrument", "uninstrument"]

# The SDK's default buckets suit milliseconds, and would put nearly every wait in the first.
_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600)


def instrument(
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
    group: Callable[[str], str] | None = None,
) -> None:
    """Record every acquisition that starts from now on. A second call replaces the first.

    Args:
        tracer_provider, meter_provider: By default the global ones, which may be set later.
        group: Maps a lock's name to one of a few values, for the metric attribute
            `asynclock.group`. Without it, metrics say nothing of names.
    """
    if group is not None and not callable(group):
        raise TypeError(f"group must be a function of the lock's name, not {group!r}")
    telemetry.observer = _Observer(
        trace.get_tracer("asynclock", tracer_provider=tracer_provider),
        metrics.get_meter("asynclock", meter_provider=meter_provider),
        group,
    )


def uninstrument() -> None:
    """Stop recording. Acquisitions that are under way are still followed to their end."""
    telemetry.observer = None


class _Observer:
    def __init__(
        self, tracer: trace.Tracer, meter: metrics.Meter, group: Callable[[str], str] | None
    ) -> None:
        def duration(name: str, description: str) -> metrics.Histogram:
            return meter.create_histogram(
                name, "s", description, explicit_bucket_boundaries_advisory=_BUCKETS
            )

        self.tracer = tracer
        self.waits = duration("asynclock.wait.duration", "From asking for a lock to the outcome")
        self.holds = duration("asynclock.hold.duration", "From the grant to the end of the lease")
        self.timeouts = meter.create_counter(
            "asynclock.timeouts", "{timeout}", "Waits that ended with the lock still busy"
        )
        self.losses = meter.create_counter("asynclock.losses", "{lease}", "Leases that were lost")
        self._renewals = duration("asynclock.renewal.duration", "Round trip of a renewal")
        self._group = group

    def waiting(self, kind: str, name: str) -> "_Acquisition":
        labels = {"asynclock.kind": kind}
        if self._group is not None:
            labels["asynclock.group"] = self._group(name)
        return _Acquisition(self, name, labels)

    def renewed(self, seconds: float) -> None:
        self._renewals.record(seconds)


class _Acquisition:
    """A wait span and then a hold span, both children of the span that asked for the lock."""

    __slots__ = ("_labels", "_name", "_observer", "_since", "_span")

    def __init__(self, observer: _Observer, name: str, labels: dict[str, str]) -> None:
        self._observer = observer
        self._name = name
        self._labels = labels
        self._begin("asynclock.wait")

    def failed(self, error: BaseException) -> None:
        outcome = "error"
        if isinstance(error, LockTimeout):
            outcome = "timeout"
            self._observer.timeouts.add(1, self._labels)
        elif isinstance(error, LockUnavailable):
            outcome = "unavailable"
        elif isinstance(error, asyncio.CancelledError):
            outcome = "cancelled"
        self._end(self._observer.waits, outcome, None if outcome == "cancelled" else str(error))

    def granted(self, fence: int) -> None:
        self._end(self._observer.waits, "acquired", None)
        self._begin("asynclock.hold")
        self._span.set_attribute("asynclock.fence", fence)

    def entered(self) -> object:
        return context.attach(trace.set_span_in_context(self._span))

    def exited(self, entry: object) -> None:
        context.detach(cast("Token[context.Context]", entry))

    def ended(self, loss: Loss | None) -> None:
        if loss is not None:
            self._observer.losses.add(1, self._labels)
        self._end(
            self._observer.holds, "released" if loss is None else "lost", loss and loss.reason
        )

    def _begin(self, span: str) -> None:
        attributes = {**self._labels, "asynclock.name": self._name}
        self._span = self._observer.tracer.start_span(span, attributes=attributes)
        self._since = clock.now()

    def _end(self, durations: metrics.Histogram, outcome: str, problem: str | None) -> None:
        durations.record(clock.now() - self._since, {**self._labels, "asynclock.outcome": outcome})
        self._span.set_attribute("asynclock.outcome", outcome)
        if problem is not None:
            self._span.set_status(trace.StatusCode.ERROR, problem)
        self._span.end()
