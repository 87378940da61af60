"""The commands, their options and their exit statuses."""

import asyncio
import inspect
import io
import logging
import os
import sys
from collections.abc import Callable, Coroutine
from functools import partial, wraps
from itertools import islice
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Group
from rich.live import Live
from typer import Argument, Option

from .. import Lock, LockLost, LockTimeout, LockUnavailable, Quorum, Semaphore, Store, __version__
from .._core import timing
from . import doctor as checks
from . import views
from .listing import Listing
from .target import Target
from .text import complain, console, explain, plain, print_json, progress, say

_STATUSES: dict[type[Exception], int] = {
    LockUnavailable: 69,
    LockTimeout: 75,
    LockLost: 76,
    ValueError: 2,
    TypeError: 2,
}
_UNEXPECTED = 70
_USAGE = "Options go after the subcommand, and a command to run goes after --"
_ANY_TTL = timing.SHORTEST_TTL  # for a lock that is never taken: it fits any --restart-grace

Name = Annotated[str, Argument(metavar="NAME", help="The lock's name.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

app = typer.Typer(
    help="Hold, inspect and revoke locks on Redis.", add_completion=False, rich_markup_mode=None
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"asynclock {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", help="Print the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass


def execute() -> int:
    """Run the command in `sys.argv`, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("asynclock").addHandler(_Complaints())
    try:
        main = typer.main.get_command(app).main
        return main(sys.argv[1:] or ["--help"], "asynclock", standalone_mode=False) or 0
    except typer.TyperException as error:
        problem = error.format_message()
        complain(f"{problem}. {_USAGE}" if problem.startswith("No such option") else problem)
        return 2
    except Exception as error:
        status = next((n for kind, n in _STATUSES.items() if isinstance(error, kind)), None)
        complain(error if status else f"{type(error).__name__}: {error}")
        return status or _UNEXPECTED


class _Complaints(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(record.getMessage())


def command(function: Callable[..., Coroutine[Any, Any, int | None]]) -> None:
    """Register a command, with the options of `Target` in place of its first parameter."""
    shared = inspect.signature(Target).parameters
    _, *own = inspect.signature(function).parameters.values()

    @wraps(function)
    def call(**values: Any) -> int | None:
        target = Target(**{name: values.pop(name) for name in shared})
        return asyncio.run(function(target, **values))

    parameters = [*own, *shared.values()]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command()(call)


def _seconds(help: str) -> Any:
    return Option(metavar="SECONDS", help=help)


@command
async def run(
    target: Target,
    name: Name,
    words: Annotated[list[str], Argument(metavar="COMMAND", help="Put -- before it.")],
    ttl: Annotated[float, _seconds("How long the lock outlives a dead holder.")] = 10,
    wait: Annotated[float | None, _seconds("0 tries once. Default: no limit.")] = None,
    min_hold: Annotated[float, _seconds("Keep the name taken this long after the grant.")] = 0,
    max_hold: Annotated[float | None, _seconds("End the command, as a loss, by then.")] = None,
    limit: Annotated[int | None, Option(metavar="N", help="Let up to N commands in.")] = None,
    permits: Annotated[int, Option(metavar="N", help="How many of --limit to take.")] = 1,
    label: Annotated[str | None, Option(metavar="TEXT", help="Shown by ls and show.")] = None,
    kill_after: Annotated[float, _seconds("The most time from SIGTERM to SIGKILL.")] = 5,
) -> int:
    """Run a command while holding a lock.

    Exits with the command's status, or 75 if the lock stayed busy, 76 if it was lost, and 69 if
    Redis is unavailable. The command finds the fence in ASYNCLOCK_FENCE.
    """
    if os.name != "posix":
        raise ValueError("run needs a POSIX system")
    from .run import Job

    if not 0 <= kill_after <= 86400:
        raise ValueError(f"--kill-after must be between 0 s and a day, not {kill_after}")
    options: dict[str, Any] = {"ttl": ttl, "wait": wait, "min_hold": min_hold, "max_hold": max_hold}
    options |= {"label": label, "cancel_on_loss": False}
    store = target.store()
    lock: Lock | Semaphore
    if limit is not None:
        lock = Semaphore(store, name, limit, permits=permits, **options)
    elif permits == 1:
        lock = Lock(store, name, **options)
    else:
        raise ValueError("--permits needs --limit")
    return await Job(words, kill_after, partial(store.ready, ttl=ttl)).run(lock)


@command
async def ls(
    target: Target,
    pattern: Annotated[str, Argument(metavar="PATTERN", help="A Redis glob.")] = "*",
    watch: Annotated[bool, Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
    as_json: Json = False,
) -> int:
    """List the locks that are held, and any deadlock among them."""
    store = target.store()
    if watch and console().is_terminal and not as_json:
        await _watch(store, pattern)
    while True:
        try:
            await _list(store, pattern, as_json)
        except LockUnavailable as error:
            complain(f"cannot list locks: {error.reason}")
            if not watch:
                return _STATUSES[LockUnavailable]
        if not watch:
            return 0
        await asyncio.sleep(1)


async def _list(store: Store | Quorum, pattern: str, as_json: bool) -> None:
    listing = Listing(pattern, as_json)
    with progress(lambda: f"read {listing.count:,} locks" if listing.count else "scanning keys"):
        await listing.read(store)
    if as_json:
        sys.stdout.writelines(listing.json_parts())
        for line in listing.deadlocks():
            say(line)
    else:
        sys.stdout.writelines(f"{line}\n" for line in listing.lines())
        sys.stdout.writelines(f"\n{line}\n" for line in listing.deadlocks())
    sys.stdout.flush()


async def _watch(store: Store | Quorum, pattern: str) -> NoReturn:
    heading = plain(f"Locks that match {pattern}, every second. Ctrl-C ends.", "dim")
    with Live(heading, console=console(), auto_refresh=False, screen=True) as live:
        while True:
            listing = Listing(pattern, as_json=False)
            try:
                await listing.read(store)
            except LockUnavailable as error:
                view = [plain(explain(error.reason), "red")]
            else:
                view = [plain(line, "red") for line in listing.deadlocks()]
                view += map(plain, islice(listing.lines(), live.console.height))
            live.update(Group(heading, "", *view), refresh=True)
            await asyncio.sleep(1)


@command
async def show(target: Target, name: Name, as_json: Json = False) -> None:
    """Show who holds a lock and who waits for it."""
    snapshot = await Lock(target.store(), name, ttl=_ANY_TTL).inspect()
    if as_json:
        print_json(views.as_json(snapshot))
    else:
        console().print(views.details(snapshot))


@command
async def revoke(
    target: Target,
    name: Name,
    fence: Annotated[int | None, Option(metavar="N", help="Only the holder with it.")] = None,
    as_json: Json = False,
) -> int:
    """Take a lock from its holders.

    The next waiter enters once they have stopped or their leases have run out. Exits with 1 if
    there was nothing to revoke.
    """
    lock = Lock(target.store(), name, ttl=_ANY_TTL)
    snapshot = await lock.inspect()
    revoked = await lock.revoke(fence=fence)
    if as_json:
        print_json({**views.as_json(snapshot), "revoked": revoked})
    else:
        console().print(plain(views.revocation(snapshot, fence, revoked)))
    return 0 if revoked else 1


@command
async def doctor(target: Target, as_json: Json = False) -> int:
    """Check that Redis is fit for locks, and say what to change.

    Exits with 1 if a check fails. A warning is no failure.
    """
    report = await checks.examine(target)
    findings = [{"server": s, **f._asdict()} for s, found in report.items() for f in found]
    if as_json:
        print_json(findings)
    else:
        console().print(checks.render(report))
    return int(any(finding["status"] == checks.FAIL for finding in findings))
