"""Opens and vets the two connections of a link."""

import asyncio
from typing import NamedTuple

from redis import exceptions
from redis.asyncio.connection import AbstractConnection

from .connections import ask_if_allowed, connect, hang_up, read_info
from .primaries import Location
from .scripts import PRELOADED, Script
from .server import Server


class Greeting(NamedTuple):
    replicas: int
    sees_info: bool
    unloaded: set[Script]


async def greet(
    commands: AbstractConnection,
    pushes: AbstractConnection,
    channel: bytes,
    server: Server,
    location: Location,
) -> tuple[Greeting, bool]:
    """Returns what the server said, and whether we may subscribe."""
    greeting, subscribed = await asyncio.gather(
        _prepare(commands, server, location), _subscribe(pushes, channel), return_exceptions=True
    )
    if isinstance(greeting, BaseException):
        raise greeting
    if isinstance(subscribed, BaseException):
        raise subscribed
    return greeting, subscribed


async def roll_call(connection: AbstractConnection) -> int:
    """Count replicas without INFO. Only a WAIT that blocks asks them to answer."""
    return await ask_if_allowed(connection, "WAIT", 1000, 50) or 0


async def _prepare(connection: AbstractConnection, server: Server, location: Location) -> Greeting:
    await connect(connection)
    loads = [(b"SCRIPT", b"LOAD", script.source) for script in PRELOADED]
    await connection.send_packed_command(connection.pack_commands(loads))
    unloaded = set()
    for script in PRELOADED:
        try:
            await connection.read_response()
        except exceptions.ResponseError:
            unloaded.add(script)
    if (reply := await ask_if_allowed(connection, "INFO")) is not None:
        info = read_info(reply)
        server.admit(info, location.address)
        return Greeting(server.count_replicas(info), True, unloaded)
    hello = await ask_if_allowed(connection, "HELLO", 2) or []
    server.admit_unseen(dict(zip(hello[::2], hello[1::2], strict=True)), location.address)
    replicas = await roll_call(connection) if server.settings.replicas is None else 0
    return Greeting(replicas, False, unloaded)


async def _subscribe(connection: AbstractConnection, channel: bytes) -> bool:
    await connect(connection)
    if await ask_if_allowed(connection, "SUBSCRIBE", channel) is None:
        await hang_up(connection)
        return False
    return True
