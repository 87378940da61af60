"""MultiLock: several names, all or none."""

from collections.abc import Iterable
from time import monotonic
from typing import Unpack

from ._backend import Backend, step_ends
from ._errors import LockTimeout, LockUnavailable
from ._group import Group
from ._hold import HELD, HURRIED, Hold, abandon
from ._primitive import Primitive
from ._redis.clients import Client
from ._redis.failures import NO_ANSWER
from ._terms import Options, Terms, check_name


class MultiLock(Primitive):
    """Holds every one of `names`, or none. Takes the options of `Lock`.

    Names are taken in sorted order, and the earlier ones are held while it waits for the later,
    so MultiLocks never deadlock. `wait` covers the whole. Losing one name loses the lease. Its
    fence is written to every name, so it is good for each of them.
    """

    _kind = "multi"

    def __init__(
        self, redis: Client | Backend, names: Iterable[str], **options: Unpack[Options]
    ) -> None:
        if isinstance(names, str | bytes) or not isinstance(names, Iterable):
            raise TypeError(f"names must be a list of names, not a {type(names).__name__}")
        self.names = tuple(sorted(set(map(check_name, names))))
        if not self.names:
            raise ValueError("names must not be empty")
        super().__init__(redis, self.names[0], **options)
        self.name, self._names = ", ".join(self.names), self.names

    async def _take(self, terms: Terms, task_name: str) -> Hold:
        started = monotonic()
        while True:
            group = Group(len(self.names))
            try:
                for name in self.names:
                    group.add(await self._backend._acquire(name, terms, task_name, started))
                    if group.state is not HELD:
                        break
                else:
                    if await group.agree(step_ends(started, terms)):
                        return group
            except BaseException as error:
                await abandon(group, error)
                if isinstance(error, LockTimeout) and not group.settled:
                    await group.change()
                raise
            group.leave(used=False, within=HURRIED)
            if monotonic() >= started + max(terms.wait, 1):
                reason = group.cause or NO_ANSWER
                raise LockUnavailable(self.name, f"a name could not be kept: {reason}")
