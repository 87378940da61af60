"""@locked: a lock around a function, named from its arguments."""

import inspect
import re
from collections.abc import Callable, Coroutine, Iterator
from functools import wraps
from math import inf
from string import Formatter
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar, Unpack, cast

from .._core.backend import Backend
from .._redis.transport.adapter import Client
from .lock import Lock
from .primitive import ServersOf
from .request import Options
from .stores import Servers

P = ParamSpec("P")
T = TypeVar("T")

# Enough of a back end for a lock that is built only to have its options checked.
_NO_SERVERS_YET = ServersOf(cast(Backend, SimpleNamespace(longest_ttl=inf)))


def locked(
    redis: Client | Servers | Callable[[], Client | Servers], name: str, **options: Unpack[Options]
) -> Callable[[Callable[P, Coroutine[Any, Any, T]]], Callable[P, Coroutine[Any, Any, T]]]:
    """Run each call of an `async def` under a `Lock`, with the options of `Lock`.

    `name` is filled from the call's arguments by `str.format`, as in "order:{order.id}".
    `redis` may be a function, which is called at each use, for a client that is made later.
    """
    client = late_bound(redis, lambda client: Lock(client, name, **options))

    def decorate(
        function: Callable[P, Coroutine[Any, Any, T]],
    ) -> Callable[P, Coroutine[Any, Any, T]]:
        if not inspect.iscoroutinefunction(function):
            raise TypeError(
                f"@locked needs an `async def` that is no generator, not {function!r}."
                " A plain function has asynclock.sync.locked"
            )
        name_for = namer(name, function)

        @wraps(function)
        async def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
            async with Lock(client(), name_for(*args, **kwargs), **options):
                return await function(*args, **kwargs)

        return wrapper

    return decorate


def late_bound(redis: Any, build: Callable[[Any], object]) -> Callable[[], Any]:
    """A function that gives the client. It builds a lock now, so that bad options fail early."""
    if callable(redis):
        if inspect.iscoroutinefunction(redis):
            raise TypeError("the function that gives the client must not be an `async def`")
        build(_NO_SERVERS_YET)
        return cast("Callable[[], Any]", redis)
    build(redis)
    return lambda: redis


def namer(template: str, function: Callable[..., object]) -> Callable[..., str]:
    """A function that fills the template from the arguments of a call to `function`."""
    signature = inspect.signature(function)
    for field in _fields(template):
        if field not in signature.parameters:
            raise ValueError(f"{{{field}}} in {template!r} is no parameter of {function!r}")

    def name_for(*args: object, **kwargs: object) -> str:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        return _Naming().vformat(template, (), call.arguments)

    return name_for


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
