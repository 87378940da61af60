"""Picks the link that serves a key."""

from .link import NOW, Link, Sender, Urgency, User
from .primaries import Primary
from .stream import Address
from .wire import IN_FLIGHT


class Router:
    """All keys live on one primary."""

    def __init__(self, user: User, primary: Primary) -> None:
        self._user = user
        self._primary = primary
        self._link: Link | None = None

    def route(
        self,
        key: bytes,
        sender: Sender,
        urgency: Urgency,
        patience: float,
        now: float,
        redirected: Address | None,
    ) -> Link | None:
        """A link that can take a request now, or None if it has parked `sender`."""
        link = self._link
        if link is not None and link.ready:
            if now > link.look_at:
                link.before_use(now, patience)
            if link.ready and (urgency is NOW or len(link.wire.pending) < IN_FLIGHT):
                return link
            link = self._link  # closing a link may have opened the next
        if link is None or link.closed:
            link = self._link = Link(self._user, self._primary, patience)
        link.park(sender, urgency)
        return None

    def is_opening(self, key: bytes) -> bool:
        return self._link is None or not self._link.ready

    def links(self) -> list[Link]:
        link = self._link
        return [link] if link is not None and not link.closed else []

    def close(self) -> None:
        for link in self.links():
            link.close()

    async def primaries(self) -> dict[int, Primary]:
        """Each primary, by a slot that it serves."""
        return {0: self._primary}
