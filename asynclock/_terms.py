"""Checks names and options, and turns them into the terms of a claim."""

from dataclasses import dataclass, replace
from datetime import timedelta
from functools import lru_cache
from math import ceil, inf
from numbers import Real
from typing import Any, TypedDict
from urllib.parse import quote

Seconds = float | timedelta

EXCLUSIVE = "exclusive"
READ = "read"  # any other mode is a semaphore's limit

_LONGEST_NAME = 1024
_LONGEST_TIME = 10 * 365 * 86400
_SHORTEST_LEASE = 0.1


class Options(TypedDict, total=False):
    """The keyword options of `Lock`."""

    ttl: Seconds
    wait: Seconds | None
    reentrant: bool
    cancel_on_loss: bool
    max_hold: Seconds | None
    min_hold: Seconds
    stall_grace: Seconds


@dataclass(frozen=True, slots=True)
class Terms:
    mode: str
    ttl: float  # capped by max_hold
    full_ttl: float
    wait: float
    max_hold: float
    longest: float  # how long the key can outlive a renewal
    wire: bytes
    patience: float  # silence after which a connection is replaced
    retry: float


def check_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a lock's name must be a str, not {type(name).__name__}")
    if not name:
        raise ValueError("a lock's name must not be empty")
    if "\0" in name:
        raise ValueError(f"a lock's name must not contain NUL: {name[:80]!r}")
    if len(name) * 4 > _LONGEST_NAME:
        size = len(name.encode(errors="surrogatepass"))
        if size > _LONGEST_NAME:
            raise ValueError(f"a lock's name must be at most {_LONGEST_NAME} bytes, not {size}")
    return name


def seconds(option: str, value: Seconds, least: float = 0) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{option} must be a number of seconds or a timedelta, not {value!r}")
    if not least <= value <= _LONGEST_TIME:
        raise ValueError(f"{option} must be between {least:g} s and ten years, not {value!r}")
    return float(value)


def terms_of(*options: Any) -> Terms:
    try:
        return _terms_of(*options)
    except TypeError:
        pass  # the cache rejects an unhashable value before we can say which option it is
    return _terms_of.__wrapped__(*options)


@lru_cache(256, typed=True)
def _terms_of(
    mode: str,
    candidate: str,
    ttl: Seconds,
    wait: Seconds | None,
    max_hold: Seconds | None,
    min_hold: Seconds,
    stall_grace: Seconds,
) -> Terms:
    cap = inf if max_hold is None else seconds("max_hold", max_hold, _SHORTEST_LEASE)
    full_ttl = seconds("ttl", ttl, _SHORTEST_LEASE)
    life = min(full_ttl, cap)
    floor, grace = seconds("min_hold", min_hold), seconds("stall_grace", stall_grace)
    if floor > cap:
        raise ValueError(f"min_hold ({floor:g} s) must not exceed max_hold ({cap:g} s)")
    milliseconds = (ceil(round(t * 1000, 3)) for t in (life, grace, floor, cap if cap < inf else 0))
    return Terms(
        mode=mode,
        ttl=life,
        full_ttl=full_ttl,
        wait=inf if wait is None or wait == inf else seconds("wait", wait),
        max_hold=cap,
        longest=max(life + grace, floor),
        wire=" ".join([mode, *map(str, milliseconds), "=" + quote(candidate)]).encode(),
        patience=min(max(life / 4, 0.05), 2.5),
        retry=min(life / 20, 0.25),
    )


def trying_once(terms: Terms) -> Terms:
    return replace(terms, wait=0)
