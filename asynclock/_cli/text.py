"""Writes to the terminal so that no outside text can act on it."""

import json
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_SECRET = re.compile(r"(?<=://).*(?=@)|(?<=password=)\S*", re.DOTALL)
# The library's advice, in the terms of the command line.
_OPTIONS = {
    "Store(redis, allow_eviction=True)": "--allow-eviction",
    "a RedisCluster client": "--cluster",
    "restart_grace": "--restart-grace",
    "min_hold": "--min-hold",
    "max_hold": "--max-hold",
}


def plain(value: object, style: str = "") -> Text:
    """`value` on one line, with every control or invisible character spelt out."""
    spelt = (c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(value))
    return Text("".join(spelt), style)


def explain(problem: object) -> str:
    message = _SECRET.sub("***", str(problem))
    for advice, option in _OPTIONS.items():
        message = re.sub(rf"(?<=[ (]){re.escape(advice)}|^{re.escape(advice)}", option, message)
    return plain(message).plain


def complain(problem: object) -> None:
    _say(explain(problem))


@lru_cache(1)  # a loss is logged when it happens and raised later, and is to be said once
def _say(message: str) -> None:
    with suppress(OSError):
        print(f"asynclock: {message}", file=sys.stderr)


def console() -> Console:
    """Lines that go to a pipe are never wrapped."""
    return Console(width=None if sys.stdout.isatty() else 100_000)


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    result = Table(*(Column(h, overflow="fold") for h in headings), box=None, pad_edge=False)
    for row in rows:
        cells = ("-" if cell is None else cell for cell in row)
        result.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in cells))
    return result


def print_json(value: object) -> None:
    print(json.dumps(value, allow_nan=False), flush=True)
