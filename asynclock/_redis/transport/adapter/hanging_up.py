"""Closes a transport at once and silently, whatever state its event loop is in."""

import asyncio
import warnings
from contextlib import suppress
from typing import Any


def hang_up(transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
    # abort() leaves the closing of the socket to a callback, which a closed loop never runs.
    rest = _Unfinished(socket_transport(transport), loop)
    with suppress(RuntimeError):
        transport.abort()
        loop.call_soon(rest.dismiss)
        return
    rest.finish()


def socket_transport(transport: Any) -> Any:
    """What asyncio's TLS transport stands on. Any other transport is returned as it is."""
    return getattr(getattr(transport, "_ssl_protocol", None), "_transport", None) or transport


class _Unfinished:
    """Does the work of abort()'s callback if the loop is closed before that has run."""

    def __init__(self, transport: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._transport = transport
        self._is_asyncio = isinstance(loop, asyncio.BaseEventLoop)

    def dismiss(self) -> None:
        self._transport = None

    def finish(self) -> None:
        transport, self._transport = self._transport, None
        if transport is None:
            return
        if not self._is_asyncio:
            # uvloop closes the socket itself as it closes, and has no way to do so sooner. It
            # warns of each one, also of those that were aborted and so have stopped reading.
            warnings.filterwarnings(
                "ignore",
                r"unclosed resource <(TCP|Unix)Transport closed=False reading=False ",
                ResourceWarning,
            )
        elif (sock := getattr(transport, "_sock", None)) is not None:
            transport._sock = None
            sock.close()

    __del__ = finish
