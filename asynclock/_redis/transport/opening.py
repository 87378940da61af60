"""Opens and vets the two connections of a link."""

import asyncio
from functools import partial
from typing import NamedTuple

from ..._core import clock
from ..protocol import channel_of
from .examiner import Examiner, Findings
from .failures import Broken, Unreachable, is_withheld, redirect_of
from .primaries import Location, Primary
from .stream import CredentialsRefused, ReplyError
from .wire import Subscription, Wire, checked

_HUNG_UP = (
    "the connection was closed before Redis had answered. Either no server is up behind this"
    " address, or it is a proxy that lacks INFO, TIME, SCRIPT or SUBSCRIBE, as twemproxy does"
)


class Opened(NamedTuple):
    began: float
    location: Location
    commands: Wire
    pushes: Subscription | None  # None if this user may not subscribe
    examiner: Examiner
    findings: Findings


async def open_connections(primary: Primary, client: bytes) -> Opened:
    """Has no time limit, and leaves nothing open if it raises."""
    began = clock.now()
    location = await primary.locate()
    commands, pushes = Wire(), Subscription()
    channel = channel_of(primary.knowledge.settings.prefix, client)

    async def greet() -> tuple[Examiner, Findings]:
        await commands.dial(location.dial)
        examiner = Examiner(
            commands, location.server, location.mark_key, partial(primary.confirm, location)
        )
        return examiner, await examiner.greet()

    async def subscribe() -> bool:
        await pushes.dial(location.dial)
        (reply,) = await pushes.ask((b"SUBSCRIBE", channel))
        return not is_withheld(reply) and bool(checked(reply))

    try:
        greeting, subscribed = await asyncio.gather(greet(), subscribe(), return_exceptions=True)
        if isinstance(greeting, BaseException):
            raise _explained(greeting, primary)
        if isinstance(subscribed, BaseException):
            raise _explained(subscribed, primary)
        if not commands.is_open or (subscribed and not pushes.is_open):
            raise Unreachable("Redis closed a connection while the other was opening")
    except BaseException:
        commands.close()
        pushes.close()
        raise
    if not subscribed:
        pushes.close()
    return Opened(began, location, commands, pushes if subscribed else None, *greeting)


def _explained(error: BaseException, primary: Primary) -> BaseException:
    if isinstance(error, Broken):
        return Unreachable(f"{_HUNG_UP} ({error})")
    if isinstance(error, ReplyError):
        if redirect := redirect_of(error, "MOVED"):
            return primary.moved(redirect)
        if str(error).startswith("NOAUTH"):
            return CredentialsRefused(str(error))
    return error
