"""FencedValue: a value in Redis that refuses a stale holder."""

from typing import Any

from redis.typing import EncodableT

from ._errors import LockLost
from ._lease import Lease
from ._redis.clients import Client, pool_of
from ._redis.scripts import FENCED
from ._store import Store
from ._terms import EXCLUSIVE


class FencedValue:
    """A value that no lease can read or write once a newer lease has.

    It is the hash `key`, with the fields `fence` and `value`. It is the application's data, so
    it goes through the client's own pool, and connection errors are redis-py's.
    """

    def __init__(self, redis: Client | Store, key: str) -> None:
        self._client = redis._client if isinstance(redis, Store) else redis
        pool_of(self._client)
        if not isinstance(key, str):
            raise TypeError(f"key must be a str, not {type(key).__name__}")
        if not key:
            raise ValueError("key must not be empty")
        self.key = key

    async def get(self, lease: Lease) -> Any:
        """The value as the client's GET would give it, or None. Shuts out older leases.

        Raises `LockLost` if this lease has ended or a newer one has been here.
        """
        return await self._run(lease)

    async def set(self, lease: Lease, value: EncodableT) -> None:
        """Store the value. Raises `LockLost`, and stores nothing, where `get` would."""
        await self._run(lease, value)

    async def _run(self, lease: Lease, *value: EncodableT) -> Any:
        if not isinstance(lease, Lease):
            raise TypeError(f"expected a Lease, not {type(lease).__name__}")
        if lease._mode != EXCLUSIVE:
            raise TypeError("FencedValue takes exclusive leases only, not a reader's or a permit")
        lease.check()
        client: Any = self._client
        accepted, result = await client.eval(FENCED.source, 1, self.key, lease.fence, *value)
        if not accepted:
            reason = f"{self.key!r} has seen fence {int(result)}, newer than {lease.fence}"
            lease._hold.lose(reason)
            raise LockLost(lease.name, reason)
        return result
