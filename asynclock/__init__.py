"""A safe, fair and fast distributed lock for asyncio, on Redis."""

from ._decorator import locked
from ._election import Election
from ._errors import LockError, LockLost, LockTimeout, LockUnavailable
from ._fenced import FencedValue
from ._lease import Lease
from ._lock import Lock, RWLock, Semaphore
from ._multi import MultiLock
from ._quorum import Quorum
from ._snapshot import Holder, Snapshot, Waiter
from ._store import Store

__all__ = [
    "Election",
    "FencedValue",
    "Holder",
    "Lease",
    "Lock",
    "LockError",
    "LockLost",
    "LockTimeout",
    "LockUnavailable",
    "MultiLock",
    "Quorum",
    "RWLock",
    "Semaphore",
    "Snapshot",
    "Store",
    "Waiter",
    "locked",
]
