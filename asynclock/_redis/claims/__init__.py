"""A claim on one name, through its life.

| Object    | What it does                                    | Where it runs         |
|-----------|-------------------------------------------------|-----------------------|
| `Waiter`  | asks for the name, and stands in the queue      | the caller's loop     |
| `Holder`  | is the grant: a fence and a deadline            | nowhere               |
| `Renewal` | keeps a holder that lasts, and reclaims for it  | the background thread |
| `Release` | gives the name back                             | the caller's loop     |

Each of the three that run is a small state machine, driven by replies, pushes and the watchdog.
None ever awaits, so no cancel can stop it halfway. Each has one request out at a time, so a reply
always answers the request that it sent last. Every script is safe to repeat, so after a failure
that may pass it simply asks again. `short_cuts` does the two commonest requests without them, and
can be skipped.

Invariants
----------

1. A deadline is counted from when a request was sent, never from when its reply came.
2. A deadline that has passed never moves again.
3. A token that Redis may have is always released, or tried to be, before it is forgotten.
4. A token that has been withdrawn is never used again, so no late release can hit a later grant.
5. A token asks in one epoch only, so no grant that was made during a grace period is ever used.
   The exception is a token that resumes a ticket, since the ticket may have been spent on it.
"""
