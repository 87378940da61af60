"""The overlaps that a topology cannot prevent, declared before any run.

A fault that opens a hole records a `Window`. Nothing outside one is excused, and a lost update,
a stall or an error is never excused.
"""

from .checks import EARLY_RERUN, FENCE_ORDER, OVERLAP
from .history import MIN_HOLD, TTL

CUT_OFF = "primary cut off together with a replica"
UNCOUNTED = "promotion of a replica that was no longer counted"
NEW_PROCESS = "new process after a restart, with no restart_grace"
FORGOTTEN_HOLD = "restart during a min_hold longer than ttl"

EXCUSES = {
    CUT_OFF: {OVERLAP, FENCE_ORDER, EARLY_RERUN},
    UNCOUNTED: {OVERLAP, FENCE_ORDER, EARLY_RERUN},
    NEW_PROCESS: {OVERLAP, EARLY_RERUN},
    FORGOTTEN_HOLD: {EARLY_RERUN},
}


def known_hole(violation, windows):
    """The hole that explains this violation, or None."""
    return next((window.hole for window in windows if _explains(window, violation)), None)


def _explains(window, violation):
    # What the lost primary granted last outlives it by this much.
    tail = MIN_HOLD if violation.kind == EARLY_RERUN else TTL
    if not (
        violation.kind in EXCUSES[window.hole]
        and violation.name in window.names
        and window.start <= violation.at <= window.end + tail
    ):
        return False
    if window.hole in (CUT_OFF, UNCOUNTED):
        return True
    old = [hold for hold in violation.holds if hold.process != window.process]
    if not any(hold.asked < window.end for hold in old):
        return False
    if window.hole == NEW_PROCESS:
        return len(old) < len(violation.holds)
    return violation.at >= window.start + TTL
