"""One connection's stay in one epoch.

A visit knows one number that matters, `vouched_at`. It is a time on our clock. At that time or
later, the server was confirmed as the primary, and this visit was on the roster. Every grant and
every deadline is worked out from it, by `rules`.

Two things move it. A *look* is one round trip on the connection: it checks that the record still
describes the server, keeps the visit on the roster, and brings back the last confirmation that any
store has made. A *confirmation* asks afresh who the primary is. Stores take turns at that, so a
whole fleet makes about two a second. A store whose grant is waiting does not wait for its turn.

A visit never changes its epoch. If the record vanishes, is sealed or is replaced, the visit closes
its link, every request on that fails, and the next link meets whatever is there now.

Invariant: an answer to an acquire is passed on only after a read of the record that was sent behind
it has found this epoch.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from enum import Enum
from math import inf
from typing import Any, Protocol

from ..._core import clock, timing
from ..._core.terms import Terms
from ..packing import pack_command
from ..protocol import holders_channel, new_id, slot_of
from ..transport.failures import (
    Again,
    Broken,
    Deposed,
    Refused,
    Unconfirmed,
    describe,
    has_code,
)
from ..transport.link import Link
from ..transport.primaries import Confirmation, Location, Primary
from ..transport.stream import ReplyError
from . import meeting, rules
from .facts import Facts, require_primary
from .gate import Gate
from .local import LocalGrace, wait_in_steps
from .record import Reading
from .rules import Epoch

OnOutcome = Callable[[Exception | None], None]


class Listing(Enum):
    """Whether a visit's name is on the roster."""

    OFF = "it is not"
    ON = "it is, or a look that puts it there is on its way"
    LEAVING = "Redis has yet to say that it has taken it off"


class Asker(Protocol):
    def on_answer(self, reply: Any) -> None:
        """Redis's answer to an acquire, with the epoch intact behind it, or an exception."""


class Dependent(Protocol):
    def on_vouched(self, visit: "Visit") -> None:
        """`vouched_at` has moved."""

    def on_slots_changed(self, visit: "Visit") -> None:
        """This Cluster node has gained or lost slots."""


class Visit:
    link: Link["Visit"]
    gate: Gate

    def __init__(self, met: meeting.Meeting, primary: Primary, location: Location) -> None:
        assert met.reading.epoch is not None
        settings = primary.knowledge.settings
        self.primary, self.location = primary, location
        self.record, self.reading, self.facts = met.record, met.reading, met.facts
        self.epoch: Epoch = met.reading.epoch
        self.began_by = met.reading.no_earlier_than(self.epoch.began)
        in_process = met.record.wire.stream.in_process  # fakeredis, whose holders end with it
        grace = 0 if in_process else settings.restart_grace
        self.stance = rules.Stance(grace, settings.replicas is not None, met.is_local)
        self._local = LocalGrace(holders_channel(settings.prefix, met.database), self.epoch.id)
        self.refusal: Refused | None = None  # why nothing may be granted here at all
        self.may_evict = False
        self.member = new_id()  # its name on the roster
        self.cover = timing.SHORTEST_SPAN  # for how long each look keeps that name there
        self.listing = Listing.OFF
        self.vouched_at = -inf
        self.failure: Exception | None = None  # why the last look or confirmation failed
        self._failed_confirmation: tuple[float, Exception | None] = -inf, None
        self.dependents: dict[Dependent, None] = {}
        self.is_new = True  # until its first look has been reported
        self._unloaded = met.unloaded
        # Safety rests on these two times, and `vouched_at` is the earlier of them.
        self._confirmed_at = met.confirmed_at  # the latest confirmation, whichever store made it
        self._attended_at = -inf  # when the last look that succeeded was sent
        # These only decide when to ask again, and what to pass on.
        self._own_confirmation = met.confirmed_at  # the latest that this visit made
        self._looked_at = -inf  # when the last look began
        self._asked_at = -inf  # when the last confirmation began
        self._granting_at = -inf  # when the last acquire was sent
        self._round_trip = met.reading.answered - met.reading.sent
        self._version = met.reading.version + b" "
        self.unread: list[tuple[Asker, Any]] = []  # answers that wait for the read behind them
        self._after_look: list[OnOutcome] = []  # those who wait for the next look
        self._in_look: list[OnOutcome] = []  # and for the one that is out, which a close cancels
        self._after_vouching: list[tuple[OnOutcome, float]] = []
        self._jobs: dict[str, bool] = {}  # those that are running, and whether to run each again
        self._take_facts(met.facts)

    def begin(self, link: Link["Visit"], on_look: Callable[["Visit"], None]) -> None:
        self.link, self._on_look = link, on_look
        if link.pushes is None:  # it would not hear of a flush
            self.stance = self.stance._replace(is_local=False)
        self.gate = Gate(self.reading, self.stance, self._unstick_gate)
        self.record.patience = timing.CALL_TIMEOUT
        link.unloaded.update(self._unloaded)
        link.wire.set_trailer(pack_command(self.record.read_state()), self._on_state)
        self._set_least_patience()

    # What claims ask

    def before_acquire(self, terms: Terms, now: float) -> None:
        self._granting_at = now
        if now > self._looked_at + timing.LOOK_WHILE_GRANTING or terms.span > self.cover:
            self._look_for(terms, now)

    def before_renewal(self, terms: Terms, now: float) -> None:
        is_counted = self.link.pushes is not None and self.stance.restart_grace != 0
        if is_counted and not self._local.shows_leases:
            self._local.show_leases(self.link.keep_pushes_open())
        if now > self._looked_at + timing.LOOK_WHILE_RENEWING or terms.span > self.cover:
            self._look_for(terms, now)

    def _look_for(self, terms: Terms, now: float) -> None:
        if terms.span > self.cover:  # the roster does not have our name for long enough yet
            self.cover = terms.span
            self._attended_at = self.vouched_at = -inf
        self._looked_at = now
        self.look()

    def after_look(self, callback: OnOutcome) -> None:
        """Call back once a look that starts from now has found the epoch intact, or has failed."""
        self._after_look.append(callback)
        self.look()

    def after_vouching(self, callback: OnOutcome, granted_by: float) -> None:
        """Call back once a grant that Redis had made by then counts, or if that cannot be shown."""
        self._after_vouching.append((callback, granted_by))
        if "look" not in self._jobs:
            self.look()

    def may_take_over(self, old: "Visit", renewed_until: float, vouched: float, ttl: float) -> bool:
        """Whether a valid lease of another epoch may move here."""
        if rules.leaves_no_primary_behind(old.epoch, self.epoch, self.stance):
            return True
        if not rules.has_outlasted(self._confirmed_at, old.began_by):
            return False
        disagreement = self.primary.disagreement
        return rules.may_move(renewed_until, vouched, ttl, self.began_by, disagreement)

    def may_open_under(self, old: "Visit") -> bool:
        """Whether a store on this server's machine may be let in while a lease of `old` lasts."""
        return not self.epoch.is_successor and self.began_by > old.began_by

    def serves(self, key: bytes) -> bool:
        """False if the record says that the key's Cluster slot is on another node."""
        return not self.epoch.arrivals or rules.arrival_of(self.epoch, slot_of(key)) is not None

    def reclaim_before(self, key: bytes) -> float:
        arrived = rules.arrival_of(self.epoch, slot_of(key)) if self.epoch.arrivals else 0
        now = self.reading.server_time
        return rules.reclaim_before(self.epoch, now, now if arrived is None else arrived)

    # The read behind a batch of acquires

    def _on_state(self, state: Any) -> None:
        unread, self.unread = self.unread, []

        def pass_on(failure: Exception | None) -> None:
            for asker, reply in unread:
                asker.on_answer(failure or reply)

        if type(state) is bytes and state.startswith(self._version):
            pass_on(None)
        elif self.link.closed:
            pass_on(state if isinstance(state, Exception) else Broken("its epoch has ended"))
        else:
            self.after_look(pass_on)

    # Looks

    def tick(self, now: float, in_use: bool) -> None:
        interval = timing.LINK_TICK if self.gate.has_waiters else timing.LOOK_AT_LEAST_EVERY
        if in_use and now >= self._looked_at + interval and "look" not in self._jobs:
            self.look()

    def on_record_changed(self, in_use: bool) -> None:
        """A store that is idle, and off the roster, finds out when it is next used."""
        if in_use or self.listing is not Listing.OFF or self._local.shows_leases:
            self.look()
        else:
            self._looked_at = -inf

    def look(self) -> None:
        self._start("look", self._look)

    async def _look(self) -> None:
        self._in_look, self._after_look = self._in_look + self._after_look, []
        # A server that has been replaced may leave its connections silent.
        delay = timing.SLOW_ANSWER + 4 * self._round_trip
        doubt = asyncio.get_running_loop().call_later(delay, self._ask_who_is_primary)
        try:
            has_turn = await self._attend()
        finally:
            doubt.cancel()
        callbacks, self._in_look = self._in_look, []
        for callback in callbacks:
            callback(None)
        self._on_vouched()
        self._on_look(self)
        self.is_new = False
        awaited = [granted_by for _, granted_by in self._after_vouching]
        if has_turn or not all(rules.is_fresh(self._confirmed_at, each) for each in awaited):
            self._ask_who_is_primary(for_grant_by=max(awaited, default=None))
        elif awaited:
            self.look()
        elif not rules.is_fresh(self._confirmed_at, self.reading.sent):
            self._start("wait for the turn's holder", self._confirm_unless_another_does)
        if rules.revised(self.epoch, self.facts) != self.epoch:
            self._start("revise", lambda: self.revise(lambda each: rules.revised(each, self.facts)))

    async def _attend(self) -> bool:
        """Returns whether it is our turn to confirm the primary."""
        while True:
            now, known, cover = clock.now(), self.reading, self.cover
            is_granting = now < self._granting_at + timing.FRESH_FOR
            turn = timing.CONFIRM_WHILE_GRANTING if is_granting else timing.CONFIRM_WHILE_RENEWING
            self._looked_at, self.listing = now, Listing.ON
            info = self.link.wire.request((b"INFO",), timing.CALL_TIMEOUT)
            reading = await self.record.attend(
                known, self.member, cover, self._own_confirmation, turn
            )
            self._take_facts(Facts.of(await info))
            self._take_reading(reading)
            if not rules.continues(self.epoch, rules.signs_of(self.facts, reading.server_time)):
                raise Again("the server has changed")
            is_listed = self.listing is Listing.ON and cover == self.cover
            if reading.version == known.version and is_listed:
                break
        self._attended_at, self.failure = reading.sent, None
        self._round_trip = min(self._round_trip, reading.answered - reading.sent)
        self._set_least_patience()
        return reading.has_turn

    def _take_facts(self, facts: Facts) -> None:
        require_primary(facts.role)
        self.facts, policy = facts, facts.eviction
        self.may_evict = policy != "noeviction" and not self.record.wire.stream.in_process
        is_safe = policy is None or policy == "noeviction" or policy.startswith("volatile-")
        self.refusal = None
        if not (is_safe or self.primary.knowledge.settings.allow_eviction):
            self.refusal = Refused(
                f"Redis may evict a held lock (maxmemory-policy is {policy}). Set maxmemory-policy"
                " to noeviction or a volatile one, or accept the risk with"
                " Store(redis, allow_eviction=True)"
            )

    def _take_reading(self, reading: Reading) -> None:
        epoch = reading.epoch
        if epoch is None or epoch.id != self.epoch.id:
            raise Again("Redis has lost or replaced its record of the locks")
        if epoch.sealed_for is not None:
            raise Deposed("it has handed its locks over to a new primary")
        have_slots_changed = epoch.arrivals != self.epoch.arrivals
        self.epoch, self.reading, self._version = epoch, reading, reading.version + b" "
        if reading.confirmed:
            self._confirmed_at = max(self._confirmed_at, reading.no_later_than(reading.confirmed))
        self.gate.on_reading(reading)
        for dependent in list(self.dependents) if have_slots_changed else ():
            dependent.on_slots_changed(self)

    def _set_least_patience(self) -> None:
        may_wait = bool(self.primary.knowledge.settings.replicas)
        self.link.wire.least_patience = timing.least_patience(self._round_trip, may_wait)

    def _on_vouched(self) -> None:
        vouched_at = min(self._confirmed_at, self._attended_at)
        if vouched_at > self.vouched_at:
            self.vouched_at = vouched_at
            for dependent in list(self.dependents):
                dependent.on_vouched(self)
        waiting, self._after_vouching = self._after_vouching, []
        for callback, granted_by in waiting:
            if rules.is_fresh(self.vouched_at, granted_by):
                callback(None)
            else:
                self._after_vouching.append((callback, granted_by))

    def sign_off(self) -> None:
        """Leave the roster, so that no roll call waits for us. The next look joins it again."""

        def on_reply(reply: Any) -> None:
            if isinstance(reply, Exception):
                # The server may have just handed over. Then its successor has our name, and would
                # wait for us. A store whose link has closed checks in there.
                self.link.close(reply)
            elif self.listing is Listing.LEAVING:
                self.listing = Listing.OFF

        self.listing = Listing.LEAVING
        self._attended_at = self.vouched_at = self._looked_at = -inf
        self.link.wire.send(pack_command(self.record.sign_off(self.member)), on_reply, inf)

    # Confirmations

    @property
    def unconfirmed(self) -> Exception | None:
        """Why a confirmation has failed, unless some store has made a later one."""
        asked_at, failure = self._failed_confirmation
        return failure if asked_at > self._confirmed_at else None

    def _ask_who_is_primary(self, for_grant_by: float | None = None) -> None:
        """Questions may overlap, so that one which hangs does not hold up the next."""
        now = clock.now()
        is_enough = for_grant_by is None or rules.is_fresh(self._asked_at, for_grant_by)
        if not (is_enough and now < self._asked_at + timing.CONFIRM_WHILE_GRANTING):
            self._asked_at = now
            self.link.start_job(self._confirm, "confirmation")

    async def _confirm_unless_another_does(self) -> None:
        await asyncio.sleep(timing.SLOW_ANSWER / 2 + 4 * self._round_trip)
        await self._attend()
        self._on_vouched()
        if not rules.is_fresh(self._confirmed_at, self.reading.sent):
            self._ask_who_is_primary()

    async def _confirm(self) -> None:
        asked_at = clock.now()
        try:
            async with asyncio.timeout(self.primary.knowledge.connect_timeout):
                found = await meeting.confirm(self.primary, self.location, self.record, self.epoch)
        except Exception as error:
            # Just after an epoch begins, the address may still lead to the old primary.
            if isinstance(error, Deposed) and asked_at > self.began_by + timing.DISAGREEMENT:
                self.link.close(error)
            elif asked_at > self._confirmed_at:
                self._asked_at = -inf
                self.failure = Unconfirmed(f"cannot confirm who the primary is: {describe(error)}")
                self._failed_confirmation = asked_at, self.failure
                self._fail_grants(self.failure)
            return
        if self._may_have_regained_slots(found):
            self._start("seal", lambda: self._end_unless_watched(found))
        else:
            self._take_confirmation(found)

    def _may_have_regained_slots(self, found: Confirmation) -> bool:
        unwatched_for = clock.now() - self._confirmed_at
        return rules.may_have_regained_slots(self.epoch, found.config_epoch, unwatched_for)

    async def _end_unless_watched(self, found: Confirmation) -> None:
        """A visit that is new or has been idle does not know of the others' confirmations."""
        self._take_reading(await self.record.read())
        if self._may_have_regained_slots(found):
            await self.revise(rules.ended)
        else:
            self._take_confirmation(found)

    def _take_confirmation(self, found: Confirmation) -> None:
        self._own_confirmation = max(self._own_confirmation, found.asked_at)
        self._confirmed_at = max(self._confirmed_at, found.asked_at)
        self._on_vouched()
        self.look()  # which passes the confirmation on to the other stores
        if (slots := found.slots) is not None:

            def with_slots(epoch: Epoch) -> Epoch:
                epoch = replace(epoch, config_epoch=found.config_epoch)
                return rules.with_slots(epoch, slots, self.reading.server_time)

            self._start("note the slots", lambda: self._revise_afresh(with_slots))

    # Changing the record

    async def revise(self, change: Callable[[Epoch], Epoch]) -> None:
        """Apply `change` to the record as it is stored."""
        while (epoch := change(self.epoch)) != self.epoch:
            self._take_reading(await self.record.replace(self.reading, epoch))

    async def _revise_afresh(self, change: Callable[[Epoch], Epoch]) -> None:
        """For a change that needs the server's time."""
        if change(self.epoch) != self.epoch:
            self._take_reading(await self.record.read())
            await self.revise(change)

    def _unstick_gate(self) -> None:
        if self.epoch.opened:
            self._ask_who_is_primary()  # which notes the slots that have arrived
        elif "open" not in self._jobs:
            self._start("open", self._open)

    async def _open(self) -> None:
        """Note in the record that grants begin. The gate has waited out all but a local grace."""
        is_local = rules.has_local_grace(self.epoch, self.stance)

        def time_left() -> float:
            opens_at = rules.opens_at(self.epoch, self.stance, 0) if is_local else -inf
            return opens_at - self.reading.server_time

        def opened(epoch: Epoch) -> Epoch:
            is_due = not epoch.opened and time_left() <= 0
            return replace(epoch, opened=self.reading.server_time) if is_due else epoch

        while not self.epoch.opened:
            await wait_in_steps(time_left())
            while is_local and clock.now() < self.began_by + timing.LONGEST_LOCAL_GRACE:
                if not await self._local.are_leases_astray(self.record):
                    break
                await asyncio.sleep(timing.POLL)
            self._take_reading(await self.record.read())
            await self.revise(opened)

    # Jobs and their failures

    def _start(self, name: str, job: Callable[[], Awaitable[None]]) -> None:
        """Run `job`, or if it is running, run it once more when it ends.

        A run that has begun may have read its facts too early for this caller. Closing the link
        cancels every job, and `on_closed` then tells whoever was waiting for one.
        """

        async def run() -> None:
            try:
                while self._jobs[name]:
                    self._jobs[name] = False
                    await job()
            except Exception as error:
                self._on_job_failed(error)
            finally:
                self._jobs.pop(name, None)

        is_running, self._jobs[name] = name in self._jobs, True
        if not is_running:
            self.link.start_job(run, name)

    def _on_job_failed(self, error: Exception) -> None:
        """An error such as LOADING or BUSY leaves the connection as good as it was."""
        if isinstance(error, ReplyError) and not has_code(error, "ASK|TRYAGAIN"):
            self._fail(error)
        else:
            self.link.close(error)

    def _fail_grants(self, error: Exception) -> None:
        waiting, self._after_vouching = self._after_vouching, []
        for callback, _ in waiting:
            callback(error)

    def _fail(self, error: Exception) -> None:
        self.failure = error
        callbacks, self._in_look, self._after_look = self._in_look + self._after_look, [], []
        for callback in callbacks:
            callback(error)
        self._fail_grants(error)
        self.gate.wake(error)

    def on_closed(self, error: Exception) -> None:
        self.dependents.clear()
        self._fail(error)
