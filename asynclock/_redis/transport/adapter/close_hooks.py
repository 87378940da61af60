"""Notices that the user closes a client. The libraries have no hook, so we wrap their methods."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any
from weakref import WeakMethod

Callback = Callable[[], None]


class CloseHooks:
    def __init__(self) -> None:
        self._references: list[Callable[[], Callback | None]] = []

    def add(self, callback: Callback) -> None:
        # Changed in place, one step at a time, since any thread may add.
        for dead in [each for each in self._references if each() is None]:
            with suppress(ValueError):
                self._references.remove(dead)
        weak = inspect.ismethod(callback)
        self._references.append(WeakMethod(callback) if weak else lambda: callback)

    def fire(self) -> None:
        for reference in self._references.copy():
            if (callback := reference()) is not None:
                callback()

    def watch(self, owner: Any, method: str) -> None:
        original = getattr(owner, method)
        if getattr(original, "asynclock_hooks", None) is self:
            return

        def before(*args: object, **kwargs: object) -> None:
            # A pool may be asked to drop only idle connections, as Sentinel's does by itself.
            if method != "disconnect" or (args[0] if args else kwargs.get("inuse_connections", 1)):
                self.fire()

        def close(*args: object, **kwargs: object) -> object:
            before(*args, **kwargs)
            return original(*args, **kwargs)

        async def aclose(*args: object, **kwargs: object) -> object:
            before(*args, **kwargs)
            return await original(*args, **kwargs)

        wrapper: Any = wraps(original)(aclose if inspect.iscoroutinefunction(original) else close)
        wrapper.asynclock_hooks = self
        setattr(owner, method, wrapper)


def hooks_of(closers: list[tuple[Any, str]]) -> CloseHooks:
    """The hooks, kept on the first object, that fire when any of these methods is called."""
    hooks: CloseHooks = vars(closers[0][0]).setdefault("_asynclock_close_hooks", CloseHooks())
    for owner, method in closers:
        hooks.watch(owner, method)
    return hooks
