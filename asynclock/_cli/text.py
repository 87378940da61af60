"""Writes to the terminal so that no outside text can act on it."""

import asyncio
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache

from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from .. import LockTimeout

_SECRET = re.compile(r"(?<=://).*(?=@)|(?<=password=)\S*", re.DOTALL)
# The library's advice, which `explain` puts in the terms of the command line.
_SETTING = re.compile(
    r"(?<![^ (])(?P<call>(?:Store|Quorum)\([\w.…]+, )?"
    r"(?P<name>allow_eviction|restart_grace|min_hold|max_hold|replicas(?==))"
    r"(?:=(?P<value>True|[0-9.]*[0-9]))?(?(call)\))"
)
_PROGRESS_AFTER = 0.3


def spelt(value: object) -> str:
    """`value` on one line, with every control or invisible character spelt out."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def plain(value: object, style: str = "") -> Text:
    return Text(spelt(value), style)


def explain(problem: object) -> str:
    message = _SECRET.sub("***", str(problem))
    if not isinstance(problem, LockTimeout):  # which has no advice, and quotes a holder's label
        message = _SETTING.sub(_as_option, message).replace("a RedisCluster client", "--cluster")
    return spelt(message)


def _as_option(setting: re.Match[str]) -> str:
    option = "--" + setting["name"].replace("_", "-")
    return option if setting["value"] in (None, "True") else f"{option} {setting['value']}"


def complain(problem: object) -> None:
    say(explain(problem))


@lru_cache(1)  # a loss is logged when it happens and raised later, and is to be said once
def say(message: str) -> None:
    with suppress(OSError):
        print(f"asynclock: {message}", file=sys.stderr)


def console() -> Console:
    """Lines that go to a pipe are never wrapped."""
    return Console(width=None if sys.stdout.isatty() else 100_000)


@contextmanager
def progress(describe: Callable[[], str]) -> Iterator[None]:
    """Where standard error is a terminal, keep a line there up to date while a slow block runs."""
    if not sys.stderr.isatty():
        yield
        return
    line = Live(
        get_renderable=lambda: plain(describe(), "dim"),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    timer = asyncio.get_running_loop().call_later(_PROGRESS_AFTER, line.start, True)
    try:
        yield
    finally:
        timer.cancel()
        line.stop()


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    result = Table(*(Column(h, overflow="fold") for h in headings), box=None, pad_edge=False)
    for row in rows:
        cells = ("-" if cell is None else cell for cell in row)
        result.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in cells))
    return result


def print_json(value: object) -> None:
    print(json.dumps(value, allow_nan=False), flush=True)
