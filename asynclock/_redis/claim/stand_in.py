"""The whole claim, with what it needs when its event loop cannot work for it."""

from contextlib import suppress

from ..._core import timing
from ..._core.errors import Loss, LossKind
from ..._core.hold import HELD, LEAVING, LOST, WAITING
from ..session import Session
from ..transport.failures import Refused
from .waiting import WaitingClaim

_FORKED = Loss(LossKind.forked, "it belongs to the process that this one was forked from")
_EXITING = Loss(LossKind.closed, "the process is exiting")
_LONG_AGO = 1e-9  # a `standby_deadline` that is not 0, so that `trusted_until` heeds the standby


class Claim(WaitingClaim):
    __slots__ = ()

    # Safe from any thread

    @property
    def is_used(self) -> bool:
        """Whether its release is to start `min_hold`."""
        return self._is_used if self.state is LEAVING else self.leased

    def is_renewal_due(self, now: float) -> bool:
        return now >= self._send_at

    def needs_stand_in(self, now: float) -> bool:
        """Whether a held claim cannot wait for a loop that is overdue."""
        return now >= self._send_at or self._confirmation is not None or self._is_set_aside

    def make_stand_in(self, session: Session) -> "Claim":
        """A held claim with the same token and deadline, on the standby's loop. It moves this
        one's `standby_deadline` with its own."""
        ticket = self._ticket if self.state is LEAVING else b""
        twin = Claim(session, self.name, self.terms, self._task_name, 0, 0, ticket)
        twin._adopting = self._adopting  # which Redis may have already
        twin.token, twin.fence, twin._backed = self.token, self.fence, self._backed
        twin.state, twin._standing_in_for = HELD, self
        twin._may_be_stored, twin._is_plain = True, False
        twin._deadline = twin._renewed_until = max(self._deadline, self.standby_deadline)
        if self.fence:
            twin._is_capped = self._is_capped
            twin._renewed_until = max(twin._deadline, self._renewed_until)
        self.standby_deadline = twin._deadline or _LONG_AGO
        session.claims[twin.token] = twin
        return twin

    def lose_without_loop(self, loss: Loss) -> None:
        if self.state is HELD and self.standby_loss is None:
            self.standby_deadline = self.standby_deadline or _LONG_AGO
            self.standby_loss = loss

    def leave_without_loop(self) -> None:
        if self.state is LEAVING and self.settled and not self._may_be_stored:
            return
        self.standby_deadline = self.standby_deadline or _LONG_AGO
        self.standby_release = True
        self._session.kept[self.token] = self
        with suppress(RuntimeError):  # with no thread to release it, it expires
            self._session.host.watch(self._session)

    def leave_at_exit(self) -> None:
        self.leave_without_loop()
        self.lose_without_loop(_EXITING)
        with suppress(RuntimeError):  # the loop is closed
            self.loop.call_soon_threadsafe(self._tell_block)

    # On its own loop

    def _tell_block(self) -> None:
        """One may have been just beginning, or be in a generator that another thread reads."""
        if self.guarded:
            self.lose()

    def set_aside(self) -> None:
        """Stop working on this loop, and change nothing in Redis."""
        self._stop_depending()
        self._is_parked, self._is_set_aside = False, True
        self._session.forget(self)

    def _yield_to_standby(self) -> None:
        """Something has called on us since the standby took over the end of this claim."""
        if self.loop.is_closed():
            return
        state = self.state
        self.loss, self._is_used = self.known_loss(), self.is_used
        self.state, self._may_be_stored, self._deadline = LEAVING, False, 0.0
        self._leave_line()
        self.set_aside()
        self.settled = True
        if state is WAITING or self._detach_for:  # which happens only as the process exits
            self.failure, self._detach_for = Refused(_EXITING.reason), 0.0
        if state is WAITING:
            self._ticket = b""  # one that was not resumed stays good
            self.loop.call_later(timing.EXIT_REFUSAL_DELAY, self._changed)
        elif state is LEAVING or self.guarded:  # for an acquired lease, the exit is no news
            self._changed()

    def disown(self) -> None:
        """In a forked child: the claim is the parent's, so neither trust nor release it."""
        self.state, self._deadline, self._may_be_stored, self.loss = LOST, 0.0, False, _FORKED
