"""Snapshots as tables and as JSON."""

from dataclasses import asdict
from datetime import timedelta
from math import inf
from typing import Any

from rich.console import Group, RenderableType

from .. import Holder, Snapshot, Waiter
from .text import plain, table


def as_json(snapshot: Snapshot) -> dict[str, Any]:
    result = asdict(snapshot)
    for holder in result["holders"]:
        if holder["time_left"] == inf:
            holder["time_left"] = None
    return result


def listing(snapshots: list[Snapshot]) -> RenderableType:
    """A row for each name, with its oldest holder."""
    if not snapshots:
        return plain("no locks are held")
    rows = []
    for snapshot in snapshots:
        first, *others = snapshot.holders
        who = _process(first) + (f" +{len(others)}" if others else "")
        rows.append((snapshot.name, _state(snapshot), who, *_times(first), len(snapshot.waiters)))
    return table(("NAME", "STATE", "HOLDER", "HELD", "LEFT", "WAITING"), rows)


def details(snapshot: Snapshot) -> RenderableType:
    parts: list[RenderableType] = [plain(f"{snapshot.name}: {_state(snapshot)}", "bold")]
    if snapshot.holders:
        holders = [(_process(h), _task(h), h.state, h.fence, *_times(h)) for h in snapshot.holders]
        parts += ["", table(("HOLDER", "TASK", "STATE", "FENCE", "HELD", "LEFT"), holders)]
    if snapshot.waiters:
        waiters = [(_process(w), _task(w), w.mode, _duration(w.waited)) for w in snapshot.waiters]
        parts += ["", table(("WAITER", "TASK", "MODE", "WAITED"), waiters)]
    return Group(*parts)


def revocation(snapshot: Snapshot, revoked: bool) -> str:
    """`snapshot` is from just before."""
    if revoked:
        holders = ", ".join(map(_process, snapshot.holders)) or "a new holder"
        return f"{snapshot.name}: revoked from {holders}"
    if any(holder.mode == "foreign" for holder in snapshot.holders):
        return f"{snapshot.name}: another library's key, which is left alone"
    return f"{snapshot.name}: not held"


def _state(snapshot: Snapshot) -> str:
    if not snapshot.holders:
        return "free"
    first = snapshot.holders[0]
    if first.mode == "permit":
        return f"{len(snapshot.holders)}/{snapshot.limit} permits"
    return first.mode if first.state == "held" else first.state


def _process(claim: Holder | Waiter) -> str:
    return "unknown" if claim.host is None else f"{claim.host}:{claim.pid}"


def _task(claim: Holder | Waiter) -> str | None:
    return f"{claim.task} as {claim.candidate}" if claim.candidate else claim.task


def _times(holder: Holder) -> tuple[str | None, str | None]:
    return _duration(holder.held_for), _duration(holder.time_left)


def _duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    if seconds == inf:
        return "no limit"
    return f"{seconds:.1f}s" if seconds < 60 else str(timedelta(seconds=round(seconds)))
