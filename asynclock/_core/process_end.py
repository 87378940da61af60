"""Runs a function when the process exits normally, once its threads have ended."""

import atexit
import multiprocessing
import threading
from collections.abc import Callable
from multiprocessing.util import Finalize, register_after_fork

_LAST = -1000  # among multiprocessing's finalizers


def at_exit(function: Callable[[], None]) -> None:
    """It may be called twice. A forked child of `multiprocessing` runs no `atexit` handler that
    it has inherited, so there it is one of that module's finalizers."""

    def enlist(_: object = None) -> None:
        if multiprocessing.parent_process() is not None:
            Finalize(None, _after_threads, (function,), exitpriority=_LAST)

    atexit.register(function)
    register_after_fork(function, enlist)
    enlist()


def _after_threads(function: Callable[[], None]) -> None:
    """Before Python 3.13, finalizers run before the process waits for its threads."""

    def wait_and_call() -> None:
        while threads := _other_threads():
            threads[0].join()
        function()

    if _other_threads():
        threading.Thread(target=wait_and_call, name="asynclock exit").start()
    else:
        function()


def _other_threads() -> list[threading.Thread]:
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    return [each for each in others if each.is_alive() and not each.daemon]
