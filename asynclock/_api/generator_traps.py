"""Raises an error inside an asynchronous generator as it resumes from a `yield`.

A generator that is suspended belongs to no task, so there is nothing to cancel, and its next
chunk may run to the end with no `await`. Closing it from outside would look to its reader like
the end of the stream. Only the interpreter's hooks for debuggers see it resume. They are in use
from a loss until the generator leaves its block, and never otherwise.
"""

import asyncio
import gc
import sys
import threading
import weakref
from collections.abc import Callable
from contextvars import Context
from opcode import opmap
from sys import _getframe
from types import CodeType, FrameType
from typing import Any

from .._core import timing

_AFTER_YIELD = 1  # in the two low bits of RESUME's argument

_traps: dict[FrameType, dict[object, Callable[[], BaseException]]] = {}
_changing = threading.RLock()


def set_trap(frame: FrameType, key: object, error: Callable[[], BaseException]) -> None:
    """Call on the thread that runs the generator."""
    with _changing:
        _traps.setdefault(frame, {})[key] = error
        _watch(frame.f_code)


def clear_trap(frame: FrameType, key: object) -> None:
    with _changing:
        if _traps.get(frame, {}).pop(key, None) and not _traps[frame]:
            del _traps[frame]
            _unwatch(frame.f_code)


def is_at_yield(frame: FrameType) -> bool:
    # A suspended frame is at its yield, or from Python 3.13 at the instruction after it.
    return any(_resumes_from_yield(frame, frame.f_lasti + step) for step in (0, 2))


def _resumes_from_yield(frame: FrameType, offset: int) -> bool:
    operation, argument = frame.f_code.co_code[offset : offset + 2].ljust(2, b"\0")
    return operation == opmap["RESUME"] and argument & 3 == _AFTER_YIELD


def _error_for(frame: FrameType, offset: int) -> BaseException | None:
    """None also where it resumes from an `await`, or because an exception is thrown into it."""
    errors = tuple(_traps.get(frame, {}).values())
    return errors[0]() if errors and _resumes_from_yield(frame, offset) else None


if sys.version_info >= (3, 12):
    _monitoring = sys.monitoring

    def _our_tool() -> int | None:
        return next((n for n in range(6) if _monitoring.get_tool(n) == "asynclock"), None)

    def _on_resume(code: CodeType, offset: int) -> None:
        if (error := _error_for(_getframe(1), offset)) is not None:
            raise error

    def _watch(code: CodeType) -> None:
        tool = _our_tool()
        if tool is None:
            # 3 and 4 are set aside for no kind of tool.
            tool = next((n for n in (4, 3, 5, 2, 1, 0) if _monitoring.get_tool(n) is None), None)
            if tool is None:
                return
            _monitoring.use_tool_id(tool, "asynclock")
            _monitoring.register_callback(tool, _monitoring.events.PY_RESUME, _on_resume)
        _monitoring.set_local_events(tool, code, _monitoring.events.PY_RESUME)

    def _unwatch(code: CodeType) -> None:
        tool = _our_tool()
        if tool is not None and not any(frame.f_code is code for frame in _traps):
            _monitoring.set_local_events(tool, code, 0)
            if not _traps:
                _monitoring.free_tool_id(tool)

    def collect_if_costly(frame: FrameType) -> None:
        """Monitoring costs other code nothing, so a trap may wait for the garbage collector."""

else:
    _abandoned: dict[asyncio.AbstractEventLoop, list[FrameType]] = {}

    def collect_if_costly(frame: FrameType) -> None:
        """Tracing slows the whole thread, so a generator that nothing can read is collected soon.
        One that is still referred to keeps its trap."""
        loop = asyncio.get_running_loop()
        if loop not in _abandoned:
            loop.call_later(timing.CLEANUP_TIME, _collect, loop, context=Context())
        _abandoned.setdefault(loop, []).append(frame)

    def _collect(loop: asyncio.AbstractEventLoop) -> None:
        if any(frame in _traps for frame in _abandoned.pop(loop)):
            gc.collect()

    class _Tracer:
        """The thread's trace function, in front of the one that it had."""

        def __init__(self) -> None:
            self.previous: Any = sys.gettrace()

        def __call__(self, frame: FrameType, event: str, argument: object) -> Any:
            if not _traps:
                sys.settrace(self.previous)
            elif frame in _traps and (error := _error_for(frame, frame.f_lasti)) is not None:
                # When a trace function raises, Python removes it and then drops `f_trace`.
                frame.f_trace = lambda *_: None
                weakref.finalize(frame.f_trace, sys.settrace, self)
                raise error
            if self.previous is None:
                return None
            local = self.previous(frame, event, argument)
            if _traps:
                sys.settrace(self)  # coverage's tracer installs itself whenever it is called
            return local

    def _watch(code: CodeType) -> None:
        if not isinstance(sys.gettrace(), _Tracer):
            sys.settrace(_Tracer())

    def _unwatch(code: CodeType) -> None:
        if not _traps and isinstance(tracer := sys.gettrace(), _Tracer):
            sys.settrace(tracer.previous)
