"""The claim queue in plain Python: what the Lua scripts must do, without keys or records.

Times are milliseconds. A mode is "exclusive", "read" or a semaphore's limit.
"""

from dataclasses import dataclass
from math import inf

OFFERED, BUSY, ENDED, QUEUED, OTHER_KIND = -2, -1, 0, "queued", "other kind"


@dataclass(eq=False)
class Claim:
    token: str
    client: str
    mode: str
    ttl: int
    grace: int = 0
    min_hold: int = 0
    max_hold: int = 0
    state: str = "waiting"
    serial: int = 0
    fence: int = 0
    since: int = 0
    expires: int = 0

    @property
    def cap(self):
        return self.since + self.max_hold if self.max_hold else inf

    @property
    def sure_until(self):
        """Until when it keeps others out, connected or not."""
        floor = self.since + self.min_hold
        return {"released": floor, "held": max(floor, self.expires)}.get(self.state, self.expires)


class Queue:
    def __init__(self, now, connected):
        self.now, self.connected = now, set(connected)
        self.holders, self.waiters, self.pushes = [], [], []
        self.last_fence = 0

    def holds(self, claim):
        stalled = claim.state in ("held", "revoked") and claim.client in self.connected
        grace_ends = min(claim.expires + claim.grace, claim.cap) if stalled else 0
        return claim in self.holders and self.now <= max(claim.sure_until, grace_ends)

    def waits(self, claim):
        return claim in self.waiters and self.now <= claim.expires

    def acquire(self, claim, may_queue):
        claim.serial += 1
        if claim in self.waiters:
            claim.expires = self.now + claim.ttl
        blocked = self._advance(claim.client)
        if claim in self.holders:
            if claim.state in ("revoked", "released"):
                return ENDED
            if claim.state == "offered":
                claim.state, claim.since = "held", self.now
            return [claim.fence, self._renew(claim)]
        if claim in self.waiters:
            return QUEUED
        modes = {claim.mode, *(holder.mode for holder in self.holders)}
        if len(modes) > 1 and any(map(str.isdigit, modes)):
            return OTHER_KIND
        claim.state, claim.since, claim.expires = "waiting", self.now, self.now + claim.ttl
        if not blocked and self._fits(claim):
            self._grant(claim)
            return OFFERED if claim.state == "offered" else [claim.fence, claim.expires - self.now]
        if not may_queue:
            return BUSY
        self.waiters.append(claim)
        return QUEUED

    def extend(self, claim, fence, adopted=None):
        """`adopted`, a fence or "", also starts the hold anew."""
        if not self.holds(claim) or claim.fence not in (fence, adopted):
            return 0
        if claim.state == "revoked":
            return -1
        if claim.state != "held" or self.now > claim.expires:
            return 0
        claim.fence = adopted or fence
        claim.since = claim.since if adopted is None else self.now
        self.last_fence = max(self.last_fence, claim.fence)
        return self._renew(claim)

    def release(self, claim, fence):
        outcome = 0
        if claim in self.holders:
            outcome = 0 if fence != claim.fence else -1 if claim.state == "revoked" else 1
            if fence and claim.state != "revoked" and self.now < claim.since + claim.min_hold:
                claim.state = "released"
            else:
                self.holders.remove(claim)
        elif claim in self.waiters:
            self.waiters.remove(claim)
        self._advance()
        return outcome

    def revoke(self):
        holders = list(filter(self.holds, self.holders))
        self.holders = [claim for claim in holders if claim.state not in ("released", "offered")]
        for claim in self.holders:
            claim.state = "revoked"
            self.pushes.append((claim.client, f"revoked {claim.token}"))
        self._advance()
        return len(holders)

    def _fits(self, claim):
        room = {"exclusive": 1, "read": inf}.get(claim.mode) or int(claim.mode)
        return len(self.holders) < room and all(h.mode == claim.mode for h in self.holders)

    def _advance(self, caller=None):
        """Admit waiters in order, passing over the absent. Returns whether one is left in front."""
        self.holders = list(filter(self.holds, self.holders))
        for claim in list(filter(self.waits, self.waiters)):
            if claim.client in self.connected or claim.client == caller:
                if not self._fits(claim):
                    return True
                renewed = claim.expires - claim.ttl
                self.waiters.remove(claim)
                self._grant(claim)
                words = claim.state, claim.token, claim.serial, claim.fence, claim.expires - renewed
                self.pushes.append((claim.client, " ".join(map(str, words))))
        return False

    def _grant(self, claim):
        claim.fence = self.last_fence = max(self.last_fence + 1, self.now * 1000)
        claim.state = "offered" if claim.grace or claim.min_hold else "held"
        claim.since = self.now
        claim.expires = min(claim.expires, claim.cap)
        self.holders.append(claim)

    def _renew(self, claim):
        claim.expires = min(self.now + claim.ttl, claim.cap)
        return claim.expires - self.now
