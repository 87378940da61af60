"""The checks that need to know what Redis holds, or exactly when things happened."""

import asyncio
from collections import defaultdict

from ..faults.checks import EARLY_RERUN, FENCE_ORDER, Violation
from . import bounds, once
from .troubles import Harm
from .workload import WORKLOADS

ORPHAN = "orphan"
NEEDLESS_LOSS = "needless loss"
NEEDLESS_REFUSAL = "needless refusal"
RUNS_ON = "runs on after a loss"
OUTLIVES = "outlives its record"
LONG_WAIT = "wait overrun"
TICKET_REUSED = "ticket reused"
LATE_TAKEOVER = "late takeover"

_WITHDRAWN_WITHIN = 0.5
_RECOVERED_WITHIN = 8.0  # a connection that an outage has left dead shows only when it is used
_SLOWEST = 1 + bounds.DRIFT


class Promises:
    def __init__(self, run):
        self._run, self._world, self._troubles = run, run.world, run.troubles
        self.violations = []
        self._revoked = {}  # until when each name may be revoked
        self._written = defaultdict(list)  # the holders' records after each script on a key

    def violated(self, kind, name, detail):
        self._world.log(None, f"VIOLATION {kind}: {detail}")
        self.violations.append(Violation(kind, name, self._world.now(), detail))

    def is_excused(self, violation):
        """A `min_hold` lasts only as long as Redis keeps its data. After that, fences come from
        the server's clock, and so grow only once it has caught up with the last server's."""
        if violation.kind not in (EARLY_RERUN, FENCE_ORDER):
            return False
        earlier, later = violation.holds
        if violation.kind == FENCE_ORDER and later.asked > earlier.start + self._run.plan.ttl / 10:
            return False
        # An old primary may go on granting for some seconds after its successor was named.
        losses = self._troubles.since(earlier.asked - 2, Harm.NEW_PRIMARY)
        return any(each.start <= later.start for each in losses)

    def revoking(self, name, process):
        self._revoked[name, process] = self._world.now()

    def _was_revoked(self, names, since):
        """A revoke may have been held up on its way for as long as its process was."""
        return any(
            name in names and (at >= since - 3 or self._disturbed(process, at))
            for (name, process), at in self._revoked.items()
        )

    def _disturbed(self, process, since):
        troubles = self._troubles
        pause = bounds.longest_pause(self._run.plan.longer_ttl or self._run.plan.ttl)
        return bool(
            troubles.since(since - 0.01, Harm.STALL, process)
            or troubles.since(since - _RECOVERED_WITHIN, Harm.CUT_OFF, process)
            or troubles.since(since - _RECOVERED_WITHIN - pause, Harm.NEW_PRIMARY)
        )

    def attempt_refused(self, attempt, error):
        keys = [b"asynclock:" + name.encode() for name in WORKLOADS[attempt.workload]]
        is_open = all(self._run.probes.is_open(key, attempt.asked) for key in keys)
        if is_open and not self._disturbed(attempt.worker.process, attempt.asked):
            self.violated(NEEDLESS_REFUSAL, attempt.workload, f"{attempt.label} got {error!r}")

    def attempt_granted(self, attempt):
        self._check_wait(attempt)
        attempt.granted = True

    def attempt_ended(self, attempt):
        self._check_wait(attempt)
        if not (attempt.workload == "min_hold" and attempt.granted):
            self._world.scheduler.call_later(_WITHDRAWN_WITHIN, self._check_withdrawn, attempt)

    def _check_wait(self, attempt):
        process, waited = attempt.worker.process, self._world.now() - attempt.asked
        if attempt.granted or attempt.wait is None:
            return
        allowed = max(attempt.wait, bounds.FIRST_REQUEST) + bounds.LAST_REQUEST
        if waited <= allowed * _SLOWEST or self._troubles.since(attempt.asked, Harm.STALL, process):
            return
        if self._troubles.since(attempt.asked - _RECOVERED_WITHIN, Harm.CUT_OFF, process):
            allowed += bounds.CONNECTING
        if attempt.may_be_cold:
            allowed += bounds.COLD_START
        if waited > allowed * _SLOWEST:
            detail = f"{attempt.label} waited {waited:.3f} s with wait={attempt.wait}"
            self.violated(LONG_WAIT, attempt.workload, detail)

    def _check_withdrawn(self, attempt):
        process = attempt.worker.process
        if process.alive and not self._disturbed(process, attempt.asked):
            for key, record in self._records():
                meant_to_stay = b" released " in record or b" detached " in record
                if b" " + attempt.label.encode() in record and not meant_to_stay:
                    self.violated(ORPHAN, key, f"{attempt.label} has ended, and left {record}")

    def _records(self):
        for server in self._run.topology.primaries:
            server.read_clock()
            for key in server.keyspace.live_keys():
                value = server.keyspace.values[key]
                for record in value.values() if type(value) is dict else [value]:
                    if type(record) is bytes:
                        yield repr(key)[2:-1], record

    def on_script(self, server, process, keys):
        """A holder's record is in the lock's key, or in its backup, which is the next one."""
        records = []
        for value in map(server.keyspace.values.get, keys[:2]):
            records += value.values() if type(value) is dict else [value] if value else ()
        if keys:
            self._written[server, keys[0]].append((self._world.now(), server.clock.now(), records))

    def deadline_moved(self, attempt, hold):
        """The holder stops first, even if nothing that is still on its way ever arrives."""
        servers, copies = attempt.worker.process.heard_as_of, self._run.topology.copies
        for name in hold.names:
            ends = sorted(self._known_end(server, name, attempt) for server in servers)
            if (excess := hold.deadline - ends[-copies]) > 0:
                self.violated(OUTLIVES, name, f"{hold.id} is trusted {excess:.3f} s too long")

    def _known_end(self, server, name, attempt):
        """When its record expires, as of the last that its process has heard from this server.

        A late reply from before a restart still counts, although stale data may have come since.
        """
        heard, label = attempt.worker.process.heard_as_of[server], f" {attempt.label}".encode()
        written = self._written.get((server, b"asynclock:" + name.encode()), ())
        latest = {}  # since the server's last start, and before it
        for at, reading, records in reversed(written):
            if at < attempt.asked:
                break
            # An attempt that has started again under a new token has two records for a moment.
            ends = [int(record.split()[5]) / 1000 for record in records if label in record]
            if ends and at <= heard:
                latest.setdefault(at >= server.fresh_since, at + max(ends) - reading)
                if at < server.fresh_since or attempt.asked >= server.fresh_since:
                    break
        return max(latest.values(), default=self._world.now())

    def lease_lost(self, attempt, hold):
        """A holder rides out one outage, or several that together last no longer than that."""
        ttl, process, lost = attempt.ttl, attempt.worker.process, hold.end
        since = lost - bounds.longest_pause(ttl) - 1
        troubles = self._troubles.since(since, Harm.CUT_OFF, process)
        troubles = [each for each in troubles if each.start <= lost]
        if self._was_revoked(hold.names, hold.asked):
            return
        if attempt.max_hold and (troubles or lost - hold.asked > attempt.max_hold - ttl / 5):
            return
        cause = "its process ran and could reach Redis"
        if troubles:
            ended = min(max(each.end for each in troubles), lost)
            away = ended - min(each.start for each in troubles)
            if away > bounds.ridden_out(ttl) or any(Harm.UNSTEADY in t.harm for t in troubles):
                return
            cause = f"Redis was away for only {away:.3f} s"
        detail = f"{hold.id} with ttl={ttl} was lost at {lost:.3f} s, though {cause}"
        self.violated(NEEDLESS_LOSS, hold.names[0], detail)

    def ticket_used(self, ticket, attempt):
        """A ticket, too, lasts only as long as Redis keeps its data."""
        if ticket.used_by and not self._troubles.since(ticket.issued - 2, Harm.NEW_PRIMARY):
            detail = f"{ticket.used_by} and {attempt.label} resumed the same ticket"
            self.violated(TICKET_REUSED, attempt.workload, detail)
        ticket.used_by = attempt.label

    async def expect_cancel(self, process, hold):
        """For a body that finds its lease ended."""
        since = self._world.now()
        await asyncio.sleep(bounds.STOPS_WITHIN)
        if not self._troubles.since(since - 0.01, Harm.STALL, process):
            self.violated(RUNS_ON, hold.names[0], f"{hold.id} was not cancelled")

    def holder_killed(self, process):
        """Watch the keys of the mutexes that it held. `process` is dead by now."""
        if self._run.topology.copies == 1:
            self._world.scheduler.call_later(0.1, self._watch_keys, process)

    def _watch_keys(self, process):
        now = self._world.now()
        for name, workload in (("a", "lock"), ("leader", "election")):
            key = b"asynclock:" + name.encode()
            server = self._run.topology.shard_of(key).primary
            if server.up and (life := server.call("PTTL", key)) > 0:
                record = server.call("GET", key)
                if f" {process.name}.".encode() in record:
                    delay = life / 1000 * _SLOWEST + bounds.TAKEOVER_WITHIN
                    watched = (name, workload, record, now, now + life / 1000)
                    self._world.scheduler.call_later(delay, self._check_taken_over, *watched)

    def _check_taken_over(self, name, workload, record, since, expired):
        if self._disturbed(None, since - self._run.plan.ttl):
            return
        waiting = [
            attempt.label
            for worker in self._run.workers
            for attempt in worker.attempts.values()
            if attempt.workload == workload and attempt.asked < expired and attempt.wait is None
            if not attempt.granted
        ]
        key = b"asynclock:" + name.encode()
        written = self._written[self._run.topology.shard_of(key).primary, key]
        holders = {each for at, _, records in written if at > since for each in records}
        if waiting and holders <= {record}:
            self.violated(LATE_TAKEOVER, name, f"{waiting} still wait for a dead holder's lock")

    def leftovers(self):
        """The keys that should be gone once every attempt has ended."""
        for server in self._run.topology.primaries:
            server.read_clock()
            for key in server.keyspace.live_keys():
                is_shared = key.endswith(b"\0fence") or b"\0server" in key
                if not (is_shared or once.may_stay(server, key) or self._is_unswept(server, key)):
                    yield key, server

    def _is_unswept(self, server, key):
        """A backup that came with the data of a server that evicts. Only such servers are swept."""
        policies = {each.config.policy for each in self._world.servers}
        return b"}\0b:" in key and server.config.policy == "noeviction" and len(policies) > 1

    def check_nothing_is_left(self):
        for key, server in self.leftovers():
            value = server.keyspace.values[key]
            self.violated(ORPHAN, repr(key)[2:-1], f"{server.name} still has {value}")
