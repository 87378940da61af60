"""One claim on one name in one store: it waits, holds and leaves.

Theory of operation
-------------------

A claim is a state machine. Replies, pushes, the watchdog and its owner drive it. It never awaits,
so no cancel can stop it halfway, and it is the only thing that speaks for its token.

While WAITING it sends acquire requests, and while HELD extensions. One of those is out at a time,
so a reply always answers the request that was sent at `_sent_at`. The release is the exception: it
follows, on the same connection, whatever is still on its way. A reply is ignored in a state that
it does not fit, and every script is safe to repeat, so after any failure the claim asks again.

A grant or an extension counts in two steps. Redis's reply is an offer. Then `Replication` says how
far the offer can be trusted to survive a failover, and only that moves the deadline.

It is one class, written in layers so that each state can be read alone: `base` has the
transitions, the fields and the retries; then come `leaving`, `holding` and `waiting`; and
`stand_in` has what the standby needs.

Invariants
----------

1. The deadline is counted from when a request was sent, never from when its reply came.
2. A deadline that has passed never moves again.
3. `_may_be_stored` is set before the first request leaves. While it is set, the claim does not
   end without trying to release.
4. A token that has been withdrawn is never used again, so no late release can hit a later grant.
5. Other threads write only the fields named `standby_*`.
6. Once the standby has been told to release it, it sends nothing and takes no grant. The standby
   has other connections, so a request from here could overtake the release.
"""

from .base import TRANSITIONS
from .stand_in import Claim
from .waiting import BadTicket

__all__ = ["TRANSITIONS", "BadTicket", "Claim"]
