"""@locked: a lock around a function, named from its arguments."""

import inspect
import re
from collections.abc import Callable, Coroutine, Iterator
from functools import wraps
from string import Formatter
from typing import Any, ParamSpec, TypeVar, Unpack

from ._backend import Backend
from ._lock import Lock
from ._redis.clients import Client
from ._terms import Options

P = ParamSpec("P")
T = TypeVar("T")


def locked(
    redis: Client | Backend, name: str, **options: Unpack[Options]
) -> Callable[[Callable[P, Coroutine[Any, Any, T]]], Callable[P, Coroutine[Any, Any, T]]]:
    """Run each call of an `async def` under a `Lock`, with the options of `Lock`.

    `name` is filled from the call's arguments by `str.format`, as in "order:{order.id}".
    """
    Lock(redis, name, **options)

    def decorate(
        function: Callable[P, Coroutine[Any, Any, T]],
    ) -> Callable[P, Coroutine[Any, Any, T]]:
        if not inspect.iscoroutinefunction(function):
            raise TypeError(f"@locked needs an `async def` that is no generator, not {function!r}")
        signature = inspect.signature(function)
        for field in _fields(name):
            if field not in signature.parameters:
                raise ValueError(f"{{{field}}} in {name!r} is no parameter of {function!r}")

        @wraps(function)
        async def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            async with Lock(redis, _Naming().vformat(name, (), call.arguments), **options):
                return await function(*args, **kwargs)

        return wrapper

    return decorate


class _Naming(Formatter):
    def format_field(self, value: Any, format_spec: str) -> Any:
        kind = type(value)
        if (kind.__format__, kind.__str__, kind.__repr__) == _BY_ADDRESS:
            raise TypeError(
                f"a {kind.__name__} prints as its address, so each call would take a different"
                " lock: name one of its attributes"
            )
        return format(value, format_spec)


_BY_ADDRESS: object = (object.__format__, object.__str__, object.__repr__)


def _fields(template: str) -> Iterator[str]:
    for _, field, spec, _ in Formatter().parse(template):
        if field is not None:
            yield re.split(r"[.\[]", field)[0]
            yield from _fields(spec or "")
