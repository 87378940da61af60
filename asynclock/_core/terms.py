"""Checks names and options, and turns them into the terms of a claim."""

from dataclasses import dataclass, replace
from datetime import timedelta
from math import inf
from numbers import Real

from . import timing

Seconds = float | timedelta

EXCLUSIVE = "exclusive"
READ = "read"
PERMIT = "permit"

_LONGEST_NAME = 1024
_LONGEST_LABEL = 256
_LONGEST_TIME = 10 * 365 * 86400


@dataclass(frozen=True, slots=True, eq=False)
class Terms:
    """What a claim asks for. Compared by identity, so that it is a cheap key for a cache."""

    mode: str
    limit: int  # a semaphore's, and otherwise 0
    permits: int
    candidate: str
    label: str
    ttl: float  # capped by max_hold
    full_ttl: float
    wait: float
    max_hold: float
    min_hold: float
    stall_grace: float
    # Worked out once, by `timing`:
    longest: float  # how long the key can outlive a renewal
    span: float
    margin: float
    patience: float
    retry: float


def check_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a lock's name must be a str, not {type(name).__name__}")
    if not name:
        raise ValueError("a lock's name must not be empty")
    if "\0" in name:
        raise ValueError(f"a lock's name must not contain NUL: {name[:80]!r}")
    if len(name) * 4 > _LONGEST_NAME:
        _check_size("a lock's name", name, _LONGEST_NAME)
    return name


def _check_size(what: str, text: str, most: int) -> None:
    size = len(text.encode(errors="surrogatepass"))
    if size > most:
        raise ValueError(f"{what} must be at most {most} bytes, not {size}")


def seconds(option: str, value: Seconds, least: float = 0) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{option} must be a number of seconds or a timedelta, not {value!r}")
    if not least <= value <= _LONGEST_TIME:
        raise ValueError(f"{option} must be between {least:g} s and ten years, not {value!r}")
    return float(value)


def check_ttl(ttl: float, longest: float) -> None:
    if ttl > longest:
        raise ValueError(f"ttl ({ttl:g} s) must not exceed restart_grace ({longest:g} s)")


def flag(option: str, value: bool) -> bool:
    """Text from an environment variable would count as true, "false" included."""
    if value not in (True, False):
        raise TypeError(f"{option} must be True or False, not {value!r}")
    return bool(value)


def terms_of(
    mode: str,
    limit: int,
    permits: int,
    candidate: str,
    label: str | None,
    ttl: Seconds,
    wait: Seconds | None,
    max_hold: Seconds | None,
    min_hold: Seconds,
    stall_grace: Seconds,
) -> Terms:
    if label is not None and not isinstance(label, str):
        raise TypeError(f"label must be a str, not {type(label).__name__}")
    _check_size("label", label or "", _LONGEST_LABEL)
    cap = inf if max_hold is None else seconds("max_hold", max_hold, timing.SHORTEST_TTL)
    full_ttl = seconds("ttl", ttl, timing.SHORTEST_TTL)
    life = min(full_ttl, cap)
    floor, grace = seconds("min_hold", min_hold), seconds("stall_grace", stall_grace)
    if floor > cap:
        raise ValueError(f"min_hold ({floor:g} s) must not exceed max_hold ({cap:g} s)")
    return Terms(
        mode=mode,
        limit=limit,
        permits=permits,
        candidate=candidate,
        label=label or "",
        ttl=life,
        full_ttl=full_ttl,
        wait=inf if wait is None or wait == inf else seconds("wait", wait),
        max_hold=cap,
        min_hold=floor,
        stall_grace=grace,
        longest=max(life + grace, floor),
        span=timing.span(life),
        margin=timing.margin(life),
        patience=timing.patience(life),
        retry=timing.retry_interval(life),
    )


def trying_once(terms: Terms) -> Terms:
    return replace(terms, wait=0)
