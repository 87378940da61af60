"""Threads of the operating system, also where gevent has turned `threading` into greenlets.

As a greenlet, the background loop would stand still whenever another one computes, and asyncio
would take it for the running loop of them all.
"""

import _thread
import selectors
import sys
import threading
from collections.abc import Callable
from typing import Any, Self

# gevent leaves this one alone. It must never be held across anything that waits.
RLock = _thread.RLock  # type: ignore[attr-defined,unused-ignore]


def _gevent_patches() -> Any:
    """Asked at each use, since a gunicorn worker patches after the application is imported."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey if monkey is not None and monkey.is_module_patched("threading") else None


def start_thread(function: Callable[[], object], name: str) -> None:
    """Start a daemon thread."""
    if monkey := _gevent_patches():
        monkey.get_original("_thread", "start_new_thread")(function, ())
    else:
        threading.Thread(target=function, name=name, daemon=True).start()


def new_selector() -> selectors.BaseSelector:
    """gevent's own is not safe outside its main thread."""
    if monkey := _gevent_patches():
        poll = monkey.get_original("select", "poll")
        members = {"_selector_cls": staticmethod(poll)}
        selector: selectors.BaseSelector = type("Selector", (selectors.PollSelector,), members)()
        return selector
    return selectors.DefaultSelector()


class Wakeup:
    """One thread or greenlet waits, once, until any thread calls `set`. Signals interrupt it."""

    __slots__ = ("_event", "_lock", "_watcher")

    _lock: Any

    def __enter__(self) -> Self:
        self._watcher = None
        if _gevent_patches():
            import gevent.event  # type: ignore[import-untyped,import-not-found,unused-ignore]

            self._event = gevent.event.Event()
            self._watcher = gevent.get_hub().loop.async_()
            self._watcher.start(self._event.set)
            self._lock = RLock()  # a watcher must not be sent to while it closes
        else:
            self._lock = _thread.allocate_lock()
            self._lock.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        if self._watcher is not None:
            with self._lock:
                self._watcher.close()

    def set(self) -> None:
        if self._watcher is None:
            self._lock.release()
        elif self._lock.acquire(blocking=False):  # or else the wait is over
            try:
                if self._watcher.callback is not None:
                    self._watcher.send()
            finally:
                self._lock.release()

    def wait(self, timeout: float | None = None) -> None:
        if self._watcher is None:
            self._lock.acquire(timeout=-1 if timeout is None else timeout)
        else:
            self._event.wait(timeout)
