"""The shared durations, and the arithmetic of one lease on one server. Times are seconds.

No deadline compares instants across machines, only durations. On one server, one inequality keeps
two leases apart: the holder stops first. Redis keeps a claim for its life from when the request
ran, and the holder trusts it for that life less `margin(ttl)`, from when the request was sent.
The sending is earlier, and the margin is several times what two clocks can drift apart.

What keeps two leases apart when the server changes is in `_redis/epoch/rules.py`.
"""

DRIFT = 0.01  # how far the rate of a clock may be from true

# A change of primary. `_redis/epoch/rules.py` explains the first five.
DISAGREEMENT = 2.0  # how long new connections may lead two clients to different primaries
MAJORITY_DISAGREEMENT = 1.0  # the same where a majority of Sentinels or of a Cluster is asked
FRESH_FOR = 1.0  # a grant needs a confirmation from no longer than this before it
SHORTEST_SPAN = 5.0  # a lease may outlive a confirmation by this long, however short its ttl
LOCAL_GRACE = 0.25  # the grace period of a server on this machine
LONGEST_LOCAL_GRACE = 12.0  # while holders are slow to come back. That of the default ttl
HOLDER_REDIAL = 0.05  # how soon holders try a refused connection again. Well inside LOCAL_GRACE
RECLAIM_TIME = 0.0005  # what a process with many leases is given to reclaim each of them

# Looking at a primary. A store that grants must always have a confirmation younger than FRESH_FOR.
LOOK_WHILE_GRANTING = 0.3
LOOK_WHILE_RENEWING = 1.0
LOOK_AT_LEAST_EVERY = 2.5  # while anything is held or awaited
CONFIRM_WHILE_GRANTING = 0.5  # the age of a confirmation at which some store gets the next one
CONFIRM_WHILE_RENEWING = 0.9
SLOW_ANSWER = 0.3  # after this much silence, a store asks whether the primary has moved
SIGN_OFF_AFTER = 0.5  # a store that has been idle this long takes its name off the roster

# The process
HEARTBEAT = 0.05  # a lease that lasts this long passes to the renewer
OVERDUE_AFTER = 0.1  # an event loop whose heartbeat is this old stands still
PLANNED_WITHIN = 3 * HEARTBEAT  # what is due later than this can wait for the next heartbeats
REPORT_BLOCKED_AFTER = 1.0
STARVED_AFTER = 0.005  # a busy event loop makes way for a background thread that has waited so long
LONGEST_TURN = 0.002  # and waits no longer than this for it to take its turn
BACKGROUND_LINGER = 1.0  # how long the background thread outlives its work
EARLY_RENEWER_TTL = 2.0  # under this ttl, the renewer connects before there is a lease

# Connections
CONNECT_TIMEOUT = 5.0  # where the client sets none
LINK_TICK = 0.25
LONGEST_DIAL_PAUSE = 0.75  # A holder cannot afford longer, however slow the last dial was.
CLOSE_IDLE_AFTER = 90.0
PING_EVERY = 10.0
STALE_AFTER = 7.0  # a connection is replaced if its event loop has not run for this long
CREDENTIALS_RETRY = 3.0
CALL_TIMEOUT = 2.5
LONGEST_REPLICA_WAIT = 0.5
SERVER_TICK = 0.1  # an idle Redis notices this late that a WAIT has timed out
REPORT_OUTAGE_AFTER = 1.0

# Callers
COLD_AFTER = 5.0  # a store that has been idle this long starts cold
COLD_START = 15.0  # for how long a cold start waits out a pause, whatever `wait` is
FIRST_ANSWER = 1.0  # what a first attempt gets, whatever `wait` is
LATER_ANSWER = 0.25
LAST_ANSWER = 0.5  # for the request that ends a wait
RELEASE_WAIT = 1.0  # how long a caller waits to hear that Redis has let go. Retries go on
HURRIED_RELEASE_WAIT = 0.1  # the same after a cancel or a loss
EXIT_REFUSAL_DELAY = 2 * RELEASE_WAIT  # by then Python has stopped daemon threads, silently
LONG_WAIT = 60.0
POLL = 0.05  # for a process that may not subscribe
POLL_FOR_NEWS = 0.25  # the same for a watcher, or a member of Shards
ALARM_GRID = 0.005

# Shards
MEMBER_OUTLIVES_LEASES = 0.5  # by this much, so that a short ttl does not make the roster restless
BEATS_IN_A_LIFE = 4

# A lost lease
CLEANUP_TIME = 1.0
RECANCEL_WITHIN = 0.1

SHORTEST_TTL = 0.1


def margin(ttl: float) -> float:
    """How long before its key expires a holder stops trusting its lease."""
    return ttl / 10


def span(ttl: float) -> float:
    """How long a lease may outlive the last confirmation of its primary, before the margin."""
    return max(ttl, SHORTEST_SPAN)


def renew_at(sent: float, ttl: float) -> float:
    """A little under a quarter of the ttl later, on a grid, so that renewals leave in batches.

    With the default ttl, that leaves a lease enough time to ride out 4 s with no Redis and then
    move to a new primary.
    """
    step = ttl / 42
    return ((sent + 1e-6) // step + 10) * step


def push_usable_for(ttl: float) -> float:
    """A pushed grant is taken as it is only while the request that it answers is this young."""
    return ttl / 2


def repair_interval(ttl: float) -> float:
    """How often a Quorum's holder looks for servers that it lacks. It exceeds a renewal's."""
    return ttl / 2


def patience(ttl: float) -> float:
    """The silence after which a connection is replaced."""
    return min(max(ttl / 4, 0.05), 2.5)


def least_patience(round_trip: float, may_wait: bool) -> float:
    """Locks share a connection, so the most impatient must not replace one that is well. Half of
    any patience is left for a WAIT's timeout."""
    return min(2 * (round_trip + SERVER_TICK * may_wait), patience(float("inf")))


def retry_interval(ttl: float) -> float:
    return min(ttl / 20, 0.25)


def replica_wait(patience: float) -> float:
    """The timeout of a WAIT, which must not look like a silent connection."""
    return min(patience / 2, LONGEST_REPLICA_WAIT)


def first_answer_by(started: float, now: float) -> float:
    """A first attempt gets FIRST_ANSWER, and a later one, as in a MultiLock, a fair chance."""
    return max(started + FIRST_ANSWER, now + LATER_ANSWER)


def step_ends(started: float, now: float, wait: float, patience: float) -> float:
    """By when a round trip that is one step of an acquisition must be answered."""
    return max(first_answer_by(started, now), min(started + wait, now + patience))


def round_up(time: float, step: float) -> float:
    """Times on a common grid share one wake-up and one batch."""
    return ((time + 1e-6) // step + 1) * step  # strictly later, also for a time on the grid
