"""Runs functions as the last act of a process that exits normally.

That is after its threads have ended, but for daemons, and after all its other exit handlers,
which may still hold, take and await locks.
"""

import atexit
import multiprocessing
import threading
from collections.abc import Callable
from multiprocessing.util import Finalize, register_after_fork

_LAST = -1000  # among multiprocessing's finalizers

_functions: list[Callable[[], None]] = []


def at_exit(function: Callable[[], None]) -> None:
    """The latest to be added runs first."""
    _functions.insert(0, function)


def _run() -> None:
    for function in _functions:
        function()


class _AfterAllHandlers:
    """`atexit` has no way to ask for the last place. But it drops its handlers once all have run,
    while daemon threads still do."""

    _run: Callable[[], None] | None = None  # so not when `multiprocessing` drops them in a child

    def __call__(self) -> None:
        self._run = _run

    def __del__(self) -> None:
        if self._run is not None:
            self._run()


def _enlist_in_child(_: object = None) -> None:
    """Unless it was spawned, a child of `multiprocessing` runs no inherited `atexit` handler."""
    is_child = multiprocessing.parent_process() is not None
    if is_child and multiprocessing.get_start_method(allow_none=True) != "spawn":
        Finalize(None, _run_after_threads, exitpriority=_LAST)


def _run_after_threads() -> None:
    """Before Python 3.13, finalizers run before the child waits for its threads."""

    def wait_and_run() -> None:
        while threads := _other_threads():
            threads[0].join()
        _run()

    if _other_threads():
        threading.Thread(target=wait_and_run, name="asynclock exit").start()
    else:
        _run()


def _other_threads() -> list[threading.Thread]:
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    return [each for each in others if not each.daemon and each.is_alive()]


atexit.register(_AfterAllHandlers())
register_after_fork(_run, _enlist_in_child)
_enlist_in_child()
