"""Pairs each exit from a block with its own entry.

Any number of blocks may be open on one lock object, and Python tells `__exit__` nothing about
which is ending. But `with`, `async with` and the exit stacks all look the exit method up just
before they enter, and keep what they find until they leave. So each lookup makes a new `Exit`,
and the entry that follows from the same frame claims it.

A wrapper that calls the two methods by hand looks the exit up only when it leaves. Its entry
claims nothing, and its exit is matched by where it runs.
"""

import threading
from sys import _getframe
from types import CodeType, FrameType
from typing import Any
from weakref import ref


class Exit:
    """A context manager's exit method, for one block. Subclasses are callable, and whoever looked
    it up on the class passes the manager first."""

    __slots__ = ("__weakref__", "block", "code", "frame_id", "manager")

    block: Any  # from its entry until this is called
    manager: object  # None if it was looked up on the class
    # Not the frame itself, which refers to this.
    frame_id: int
    code: CodeType


class _Latest(threading.local):
    exit: ref[Exit] | None = None  # weak, so that one that `hasattr` made is never claimed


_latest = _Latest()


class ExitMethod:
    """Stands in a class as `__exit__` or `__aexit__`."""

    def __init__(self, kind: type[Exit]) -> None:
        self._kind = kind

    def __get__(self, manager: object, owner: type | None = None) -> Exit:
        made, frame = self._kind(), _getframe(1)
        made.block = None
        made.manager = manager
        made.frame_id = id(frame)
        made.code = frame.f_code
        _latest.exit = ref(made)
        return made


def claim_exit(manager: object, caller: FrameType) -> Exit | None:
    """The exit that `caller` has just looked up. Call it before anything else can run."""
    latest = _latest.exit
    if latest is None or (made := latest()) is None:
        return None
    _latest.exit = None
    ours = made.manager is manager or made.manager is None
    return made if ours and made.frame_id == id(caller) and made.code is caller.f_code else None
