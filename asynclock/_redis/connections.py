"""Connections of our own, made with the address and credentials of the user's client."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from redis import exceptions
from redis._parsers.helpers import parse_info
from redis.asyncio.connection import AbstractConnection

Dialer = Callable[[], AbstractConnection]

_OURS: dict[str, Any] = {
    "socket_timeout": None,
    "socket_connect_timeout": None,
    "retry": None,
    "retry_on_timeout": False,
    "retry_on_error": (),
    "health_check_interval": 0,
    "decode_responses": False,
    "protocol": 2,
}
# Settings that tie a connection to the pool or cluster client that it was meant for.
_THEIRS = (
    "connection_class",
    "connection_pool",
    "max_connections",
    "response_callbacks",
    "himport_",
    "maint",
    "orig_",
    "oss_cluster_",
)


def dialer(kind: type[AbstractConnection], settings: Mapping[str, Any], **changes: Any) -> Dialer:
    kept = {name: value for name, value in settings.items() if not name.startswith(_THEIRS)}
    return partial(kind, **{**kept, **_OURS, **changes})


async def connect(connection: AbstractConnection) -> None:
    await connection.connect()  # type: ignore[no-untyped-call]


async def ask(connection: AbstractConnection, *command: Any) -> Any:
    await connection.send_command(*command)
    return await connection.read_response()


async def ask_if_allowed(connection: AbstractConnection, *command: Any) -> Any:
    """None where an ACL or a managed service withholds the command."""
    try:
        return await ask(connection, *command)
    except exceptions.ResponseError as error:
        if isinstance(error, exceptions.NoPermissionError) or "unknown" in str(error).lower():
            return None
        raise


def read_info(reply: bytes) -> dict[str, Any]:
    return parse_info(reply)  # type: ignore[no-untyped-call,no-any-return]


async def hang_up(connection: AbstractConnection) -> None:
    """Close promptly, also when the peer no longer reads."""
    writer = connection._writer
    try:
        with suppress(exceptions.RedisError, OSError):
            async with asyncio.timeout(0.1):
                await connection.disconnect()
            writer = None
    finally:
        if writer is not None:
            writer.transport.abort()


class Dialed:
    """A connection for one block. Not a generator, which a closing loop would end under us."""

    def __init__(self, dial: Dialer) -> None:
        self._connection = dial()

    async def __aenter__(self) -> AbstractConnection:
        try:
            await connect(self._connection)
        except BaseException:
            await hang_up(self._connection)
            raise
        return self._connection

    async def __aexit__(self, *_: object) -> None:
        await hang_up(self._connection)
