"""Finds the names in use."""

import asyncio
from contextlib import AsyncExitStack, suppress

from .connections import Dialed, ask
from .keys import scan_pattern
from .router import Router


async def scan_names(router: Router, prefix: bytes, pattern: str, timeout: float) -> set[str]:
    """SCAN every primary, on connections of its own, so that no renewal waits behind it."""
    match = scan_pattern(prefix, pattern)
    keys: set[bytes] = set()
    for primary in await router.primaries():
        location = await primary.locate(timeout)
        async with AsyncExitStack() as stack:
            async with asyncio.timeout(timeout):
                connection = await stack.enter_async_context(Dialed(location.dial))
            cursor = None
            while cursor != b"0":
                async with asyncio.timeout(timeout):
                    command = ("SCAN", cursor or 0, "MATCH", match, "COUNT", 1000)
                    cursor, found = await ask(connection, *command)
                keys.update(key for key in found if b"\0" not in key and key != prefix)
    names = set()
    for key in keys:
        with suppress(UnicodeDecodeError):
            names.add(key.removeprefix(prefix).decode(errors="surrogatepass"))
    return names
