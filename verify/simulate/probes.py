"""Measures for how long nothing is granted.

A probe is a new process that asks, with `wait=0`, for a name that nobody else uses. It must get it:
after a new primary's pause if there may be one, and otherwise at once. It is no witness if Redis
is out of reach again while it waits.
"""

import asyncio
from itertools import count

from . import bounds
from .topologies import DISAGREEMENT
from .troubles import Harm

LONG_PAUSE = "pause too long"
COLD_START_FAILS = "cold start fails"
ROUTINE_DELAY = "delay without a cause"

_ROUND_TRIPS = 25  # to find the primary, connect, be granted a lock, and see that it is time to


class Probes:
    def __init__(self, run):
        self._run, self._world, self._troubles = run, run.world, run.troubles
        self._numbers = count()
        self._granted_at = {}  # when a probe last found each shard open

    def is_open(self, key, since):
        """Whether the key's primary is known to have been past its pause ever since then."""
        granted_at = self._granted_at.get(self._run.topology.shard_of(key))
        if granted_at is None or granted_at > since or self._run.topology.deaf_by(since):
            return False
        return not self._troubles.since(granted_at, Harm.NEW_PRIMARY)

    def send(self, delay=0.0):
        """One to each shard that has some of the run's names."""
        if self._run.plan.probes:
            self._world.scheduler.call_later(delay, self._send_now)

    def _send_now(self):
        shards = {self._run.topology.shard_of(key): key for key in self._run.plan.keys}
        for key in shards.values():
            process = self._world.process(self._run.plan.local)
            if not self._troubles.since(self._world.now(), Harm.CUT_OFF, process):
                process.start(self._probe(process, key))

    async def _probe(self, process, key):
        world, plan, asked = self._world, self._run.plan, self._world.now()
        name = f"{{{key.decode()}}}probe {next(self._numbers)}"  # in the same slot as the key
        pause = 0 if self.is_open(key, asked) else bounds.longest_pause(plan.ttl)
        allowed = pause * (1 + 2 * bounds.DRIFT) + _ROUND_TRIPS * world.network.longest_round_trip
        allowed += bounds.TAKEOVER_WITHIN if pause else 0.01
        if pause and self._run.topology.deaf_by(asked):
            # It may be led to an old primary whose epoch has just begun. Only when all clients must
            # agree does it believe those who say that this one is deposed.
            allowed += DISAGREEMENT
        if plan.topology == "sentinel" or (plan.topology == "cluster" and plan.shards == 1):
            # It asks who the primary is once, and again when an epoch begins and when it opens.
            allowed += bounds.SILENT_PEER * (3 if pause else 1)
        async with self._run.topology.connect(world.client) as store:
            try:
                async with asyncio.timeout(allowed):
                    lease = await world.api.Lock(store, name, ttl=plan.ttl, wait=0).acquire()
            except TimeoutError:
                kind = LONG_PAUSE if pause else ROUTINE_DELAY
                return self._failed(process, asked, kind, name, f"waits over {allowed:.3f} s")
            except world.api.LockError as error:
                kind = COLD_START_FAILS if pause else ROUTINE_DELAY
                return self._failed(process, asked, kind, name, repr(error))
            shard = self._run.topology.shard_of(key)
            is_from_primary = b"asynclock:" + name.encode() in shard.primary.keyspace.values
            if pause and is_from_primary and not self._troubles.since(asked, Harm.NEW_PRIMARY):
                self._granted_at[shard] = world.now()
            await lease.release()

    def _failed(self, process, asked, kind, name, detail):
        excuses = Harm.CUT_OFF | Harm.NEW_PRIMARY if kind == ROUTINE_DELAY else Harm.CUT_OFF
        if not self._troubles.since(asked, excuses, process):
            self._run.promises.violated(kind, name, f"{process.name}, from {asked:.3f} s: {detail}")
