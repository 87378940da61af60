"""All the timing arithmetic, and the inequalities that safety rests on. Times are seconds.

No instant is ever compared across machines, only durations. Four inequalities keep two leases
apart, and `tests/leases/test_timing.py` checks each of them with clocks that drift by DRIFT.

1. The holder stops first. Redis keeps a claim for `life` from when the request ran, and the
   holder trusts it for `life - margin(ttl)` from when the request was sent, which is earlier.
2. A restart is waited out. A lease on the old server began before the new one started, so it is
   over once the new one has been up for `restart_wait`.
3. A failover is waited out. A lease that a replica lacks is trusted for a window from when the
   store last asked who the primary is. The last wrong answer comes at most a disagreement after
   the first store meets the new primary, which then grants nothing for PROMOTION_WAIT:

       ADDRESS_WINDOW + ADDRESS_DISAGREEMENT < PROMOTION_WAIT
       MAJORITY_WINDOW < PROMOTION_WAIT

   A holder that moves to the new primary leaves a record on the old one, where others may enter
   until `last_entry_after_promotion`. Its renewals count only if that record outlasts them.

4. On the server's own machine a restart costs only LOCAL_RESTART_WAIT, because the kernel has
   told the old holders, and they are back sooner than that, blocked event loop or not:

       HOLDER_REDIAL < LOCAL_RESTART_WAIT
       OVERDUE_AFTER + HEARTBEAT < LOCAL_RESTART_WAIT
"""

DRIFT = 0.01  # how far the rates of two clocks may differ

# Servers
PROMOTION_WAIT = 2.97
ADDRESS_DISAGREEMENT = 2.0  # how long one address may lead two clients to different servers
ADDRESS_WINDOW = 0.9
MAJORITY_WINDOW = 2.5  # where a majority of Sentinels or Cluster primaries is asked
QUESTIONS_PER_WINDOW = 4
LOCAL_RESTART_WAIT = 0.25
HOLDER_REDIAL = 0.05
REPLICA_MEMORY = 600.0  # how long a replica that has gone may still be promoted
LOOK_EVERY = 0.75  # how often a busy connection reads the server's INFO
LOOK_HOLDS_FOR = 1.0  # how long "it has no replicas" may be believed
LONGEST_REPLICA_WAIT = 0.5
SERVER_TICK = 0.1  # an idle Redis notices this late that a WAIT has timed out

# The process
HEARTBEAT = 0.05
OVERDUE_AFTER = 0.1  # an event loop whose heartbeat is this old stands still
PLANNED_WITHIN = 3 * HEARTBEAT  # a new claim's later timers are left to the next heartbeat
STANDBY_LINGER = 1.0

# Connections
CONNECT_TIMEOUT = 5.0  # where the client sets none
IDLE_AFTER = 5.0
STALE_AFTER = 7.0  # one that is in use is never silent this long, unless the process was frozen
CREDENTIALS_RETRY = 3.0
CALL_TIMEOUT = 2.5

# Callers
FIRST_ANSWER = 1.0  # what a first attempt gets, whatever `wait` is
LATER_ANSWER = 0.25
LAST_ANSWER = 0.5  # for the request that ends a wait
RELEASE_WAIT = 1.0  # how long a caller waits to hear that Redis has let go. Retries go on
HURRIED_RELEASE_WAIT = 0.1  # the same after a cancel or a loss
EXIT_REFUSAL_DELAY = 2 * RELEASE_WAIT  # by then Python has stopped daemon threads, silently
LONG_WAIT = 60.0
POLL = 0.05  # for a process that may not subscribe
ALARM_GRID = 0.005

# A lost lease
CLEANUP_TIME = 1.0
RECANCEL_WITHIN = 0.1

SHORTEST_TTL = 0.1


def margin(ttl: float) -> float:
    """How long before its key expires a holder stops trusting its lease."""
    return ttl / 10


def renew_at(sent: float, ttl: float) -> float:
    """A little under a third of the ttl later, on a grid, so that renewals leave in batches."""
    step = ttl / 30
    return ((sent + 1e-6) // step + 10) * step


def fresh_for(ttl: float) -> float:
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


def restart_wait(ttl: float, min_hold: float) -> float:
    return max(ttl, min_hold)


def confirmation_fresh_for(window: float) -> float:
    """A short lease begins only on a confirmation this young, and so lasts until the next."""
    return window / 2


def last_entry_after_promotion(window: float, entrants_window: float) -> float:
    """For how long after its successor was first met a primary may still let someone in."""
    return PROMOTION_WAIT - window + confirmation_fresh_for(entrants_window)


def surely_stored_until(deadline: float, ttl: float) -> float:
    """Until when Redis has a record for sure, given the deadline that it earned."""
    return deadline + margin(ttl) - 2 * DRIFT * ttl


def uncounted_window(ttl: float) -> float:
    """As ADDRESS_WINDOW, where a server lists no replicas and so a new primary waits a ttl."""
    return ttl - margin(ttl) - ADDRESS_DISAGREEMENT


def first_answer_by(started: float, now: float) -> float:
    """A first attempt gets FIRST_ANSWER, and a later one, as in a MultiLock, a fair chance."""
    first, later = started + FIRST_ANSWER, now + LATER_ANSWER
    return first if first > later else later


def step_ends(started: float, now: float, wait: float, patience: float) -> float:
    """By when a round trip that is one step of an acquisition must be answered."""
    return max(first_answer_by(started, now), min(started + wait, now + patience))


def round_up(time: float, step: float) -> float:
    """Times on a common grid share one wake-up and one batch."""
    return ((time + 1e-6) // step + 1) * step  # strictly later, also for a time on the grid
