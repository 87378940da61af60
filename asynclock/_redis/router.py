"""Picks the link that serves a key."""

from redis import exceptions

from .link import Link, Tenant
from .primaries import Primary
from .wire import Callback


class Router:
    """All keys live on one primary."""

    def __init__(self, tenant: Tenant, primary: Primary) -> None:
        self._tenant = tenant
        self._primary = primary
        self._link: Link | None = None

    def route(
        self, key: bytes, callback: Callback, patience: float, asked: exceptions.AskError | None
    ) -> Link | None:
        """A ready link, or None if `callback` will get Again or a failure instead."""
        link = self._link
        if link is not None and link.ready:
            return link
        if link is None or link.closed:
            link = self._link = Link(self._tenant, self._primary, patience)
        link.park(callback)
        return None

    def links(self) -> list[Link]:
        return [self._link] if self._link is not None and not self._link.closed else []

    def close(self) -> None:
        for link in self.links():
            link.close()

    async def primaries(self) -> list[Primary]:
        return [self._primary]
