"""Turns what a request or a claim ended in into what a caller is to see."""

from .._core.errors import LockLost, LockTimeout, LockUnavailable, LossKind
from . import protocol
from .claim import BadTicket, Claim
from .transport.failures import Refused, describe, has_code


def failure_of(name: str, error: Exception) -> Exception:
    if isinstance(error, BadTicket):
        return LockLost(
            name,
            "its ticket has been used, has expired or was revoked, or Redis has lost it",
            LossKind.gone,
        )
    if (misuse := protocol.misuse(name, error)) is not None:
        return misuse
    if has_code(error, "NOPERM") or "can't access at least one of the keys" in str(error):
        error = Refused(describe(error))
    failure = LockUnavailable(name, describe(error))
    failure.__cause__ = error
    return failure


def refusal_of(claim: Claim) -> Exception:
    """For a claim whose wait has ended with no grant."""
    if claim.failure is not None:
        return failure_of(claim.name, claim.failure)
    holders = () if claim.busy_reply is None else protocol.read_busy(claim.busy_reply)
    return LockTimeout.after(claim.name, claim.terms.wait, holders)
