"""What a suspended task is doing. The only code that knows the insides of asyncio and CPython.

`AVAILABLE` says whether they are as expected. Nothing else here may be used without it.
"""

import asyncio
import gc
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import suppress
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType, coroutine
from typing import Any

Task = asyncio.Task[Any]

_AWAITED: dict[type, str] = {
    CoroutineType: "cr_await",
    AsyncGeneratorType: "ag_await",
    GeneratorType: "gi_yieldfrom",
}
# These show what they drive to the garbage collector alone.
_WRAPPERS = {
    "async_generator_asend",
    "async_generator_athrow",
    "anext_awaitable",
    "coroutine_wrapper",
}
_GROUP_EXIT = ("TaskGroup.__aexit__", "TaskGroup._aexit")


def _chain(link: Any) -> Iterator[Any]:
    """The coroutines and generators that await one another, from `link` inwards."""
    while True:
        if type(link) in _AWAITED:
            yield link
            link = getattr(link, _AWAITED[type(link)])
        elif type(link).__name__ in _WRAPPERS:
            link = next(iter(gc.get_referents(link)), None)
        else:
            return


def _handled(outermost: Any) -> list[BaseException]:
    # The last thing that a coroutine shows the garbage collector is the exception it handles.
    lasts = (last for link in _chain(outermost) for last in gc.get_referents(link)[-1:])
    return [last for last in lasts if isinstance(last, BaseException)]


def exceptions_handled(task: Task) -> list[BaseException]:
    """Those whose `except`, `finally` or `__aexit__` the task is in, and what led to them."""
    found = _handled(task.get_coro())
    for error in found:  # grows as we go
        if error.__context__ is not None and not any(error.__context__ is e for e in found):
            found.append(error.__context__)
    return found


def generator_frames(task: Task) -> Iterator[FrameType | None]:
    """The frames of the asynchronous generators that the task is running."""
    return (link.ag_frame for link in _chain(task.get_coro()) if type(link) is AsyncGeneratorType)


def tasks_awaited(task: Task) -> list[Task]:
    """The tasks that it waits for through `await`, `gather`, `wait_for` or a TaskGroup's exit."""
    awaited = [getattr(task, "_fut_waiter", None)]
    for link in _chain(task.get_coro()):
        name = link.__qualname__
        if name in (*_GROUP_EXIT, "wait_for"):
            for local in gc.get_referents(link):
                if isinstance(local, asyncio.TaskGroup):
                    awaited.extend(getattr(local, "_tasks", ()))
                elif name == "wait_for" and isinstance(local, asyncio.Future):
                    awaited.append(local)
    for future in awaited:  # grows as we go
        awaited.extend(getattr(future, "_children", ()))
    return [each for each in dict.fromkeys(awaited) if isinstance(each, asyncio.Task)]


def is_about_to_raise(task: Task) -> bool:
    """Whether what it awaited has failed, and it has yet to hear."""
    awaited = getattr(task, "_fut_waiter", None)
    return bool(awaited and awaited.done() and (awaited.cancelled() or awaited.exception()))


def is_being_cancelled(task: Task) -> bool:
    """Whether a cancel is on its way to the task, or in its cleanup, or in that of its children."""
    groups = (link for link in _chain(task.get_coro()) if link.__qualname__ in _GROUP_EXIT)
    errors = [*exceptions_handled(task), *gc.get_referents(*groups)]
    return (
        getattr(task, "_must_cancel", False)
        or getattr(getattr(task, "_fut_waiter", None), "_cancel_requested", False)  # a gather
        or is_about_to_raise(task)
        or any(isinstance(error, asyncio.CancelledError) for error in errors)
        or any(each.cancelling() for each in tasks_awaited(task))
    )


def _probe() -> bool:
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
    return during == [error] and not after and hasattr(asyncio.Task, "_fut_waiter")


AVAILABLE = _probe()
