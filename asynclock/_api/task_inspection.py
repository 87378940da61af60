"""What a suspended task is doing, so that a cancel reaches it, and again if it is swallowed.

This is the one module of the API that looks at the insides of asyncio and CPython. It only reads.
Nothing that it says decides whether a lock is held. It decides which task is cancelled and when,
and whether a block can be an `async with` statement at all.

A suspended task is a chain of coroutines and generators, each awaiting the next. The chain shows
which generators the task is running, which exceptions it is handling, and which tasks it waits for.
`AVAILABLE` says whether a probe at import found all that as expected. Without it, and for a chain
that `is_opaque`, the callers have a plain way that needs nothing from here.
"""

import asyncio
import gc
import inspect
import sys
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import suppress
from types import AsyncGeneratorType, CoroutineType, GeneratorType, coroutine
from typing import Any

Task = asyncio.Task[Any]
AsyncGen = AsyncGeneratorType[Any, Any]

# The attribute in which each kind of link names the next.
_AWAITED: dict[type, str] = {
    CoroutineType: "cr_await",
    AsyncGeneratorType: "ag_await",
    GeneratorType: "gi_yieldfrom",
}
# These built-in types stand between two links, and show the next to the garbage collector alone.
_ADAPTERS = {
    "async_generator_asend",
    "async_generator_athrow",
    "anext_awaitable",
    "coroutine_wrapper",
}
_FUTURE_ITERATOR = "FutureIter"  # the built-in type with which a chain ends at a future

_GROUP_METHODS = {
    method.__code__ for method in vars(asyncio.TaskGroup).values() if inspect.isfunction(method)
}
_WAIT_FOR = getattr(asyncio.wait_for, "__code__", None)


def _chain(link: Any) -> Iterator[Any]:
    """The links from this one inwards. The last is what they all wait for, and may be None."""
    while True:
        if type(link).__name__ in _ADAPTERS:
            link = next(iter(gc.get_referents(link)), None)
            continue
        yield link
        if type(link) not in _AWAITED:
            return
        link = getattr(link, _AWAITED[type(link)])


def _links(outermost: Any) -> list[Any]:
    return list(_chain(outermost))[:-1]


def _coroutines(task: Task) -> list[Any]:
    return [link for link in _links(task.get_coro()) if type(link) is CoroutineType]


def _handled(outermost: Any) -> list[BaseException]:
    # The last thing that a link shows the garbage collector is the exception that it handles.
    lasts = (last for link in _links(outermost) for last in gc.get_referents(link)[-1:])
    return [last for last in lasts if isinstance(last, BaseException)]


def is_opaque(task: Task) -> bool:
    """Whether some of the task's code is out of sight, and may be handling an exception there.

    That is so for an awaitable that is compiled or written as a class, and for a coroutine that
    drives a greenlet, as SQLAlchemy's `run_sync` does.
    """
    *links, end = _chain(task.get_coro())
    if end is not None and type(end).__name__ != _FUTURE_ITERATOR:
        return True
    greenlet = getattr(sys.modules.get("greenlet"), "greenlet", ())
    return any(issubclass(type(local), greenlet) for local in gc.get_referents(*links))


def exceptions_handled(task: Task) -> list[BaseException]:
    """Those whose `except`, `finally` or `__aexit__` the task is in, and what led to them."""
    found = _handled(task.get_coro())
    for error in found:  # grows as we go
        if error.__context__ is not None and not any(error.__context__ is e for e in found):
            found.append(error.__context__)
    return found


def generators_run_by(task: Task) -> list[AsyncGen]:
    """The asynchronous generators that the task is in the middle of, outermost first."""
    return [link for link in _links(task.get_coro()) if type(link) is AsyncGeneratorType]


def is_coroutine_frame(depth: int) -> bool:
    """Whether the caller's caller at this depth is an `async def` that cannot yield."""
    return AVAILABLE and sys._getframe(depth + 1).f_code.co_flags & inspect.CO_COROUTINE != 0  # noqa: SLF001


def may_await(depth: int) -> bool:
    """False if the caller's caller at this depth is surely no `async def` of either kind."""
    asynchronous = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    return not AVAILABLE or sys._getframe(depth + 1).f_code.co_flags & asynchronous != 0  # noqa: SLF001


def tasks_awaited(task: Task) -> list[Task]:
    """The tasks that it waits for through `await`, `gather`, `wait_for` or a TaskGroup's exit."""
    awaited = [getattr(task, "_fut_waiter", None)]
    for link in _coroutines(task):
        if link.cr_code in _GROUP_METHODS:
            groups = (
                each for each in gc.get_referents(link) if isinstance(each, asyncio.TaskGroup)
            )
            awaited += (child for group in groups for child in getattr(group, "_tasks", ()))
        elif link.cr_code is _WAIT_FOR:
            awaited += (each for each in gc.get_referents(link) if isinstance(each, asyncio.Future))
    for future in awaited:  # grows as we go
        awaited.extend(getattr(future, "_children", ()))
    return [each for each in dict.fromkeys(awaited) if isinstance(each, asyncio.Task)]


def is_about_to_raise(task: Task) -> bool:
    """Whether what it awaited has failed, and it has yet to hear."""
    awaited = getattr(task, "_fut_waiter", None)
    return bool(awaited and awaited.done() and (awaited.cancelled() or awaited.exception()))


def is_being_cancelled(task: Task) -> bool:
    """Whether a cancel is on its way to the task, or in its cleanup, or in that of its children."""
    # A TaskGroup keeps the cancel in a local variable while it waits for its children.
    groups = (link for link in _coroutines(task) if link.cr_code in _GROUP_METHODS)
    errors = [*exceptions_handled(task), *gc.get_referents(*groups)]
    return (
        getattr(task, "_must_cancel", False)
        or getattr(getattr(task, "_fut_waiter", None), "_cancel_requested", False)  # a gather
        or is_about_to_raise(task)
        or any(isinstance(error, asyncio.CancelledError) for error in errors)
        or any(each.cancelling() for each in tasks_awaited(task))
    )


def _probe() -> bool:
    """Stop a chain inside an `except` and after it, and see that the two can be told apart."""

    @coroutine
    def pause() -> Generator[None, None, None]:
        yield

    async def stream() -> AsyncGenerator[object, None]:
        try:
            raise error
        except KeyError as caught:
            await pause()
            kept = caught
        await pause()
        yield kept

    async def read() -> None:
        async for _ in stream():
            pass

    error, reader = KeyError(), read()
    reader.send(None)
    during = _handled(reader)
    reader.send(None)
    after = _handled(reader)
    with suppress(StopIteration):
        reader.send(None)
    has_insides = hasattr(asyncio.Task, "_fut_waiter") and hasattr(sys, "_getframe")
    return during == [error] and not after and has_insides


AVAILABLE = _probe()
