"""Huge queues and crowds of holders, played through the scripts alone.

Each scene builds a name with `size` claims, and works it until it is through them all.
"""

from asynclock._redis import protocol
from tests.support.scripted import KEYS, START, acquire_request, extend_request, release_request

TTL = 10_000


def crowd(redis, size, mode, process="ndead", **terms):
    tokens = [f"{process}.{number:08x}" for number in range(size)]
    replies = []
    for start in range(0, size, 1000):
        batch = tokens[start : start + 1000]
        replies += redis.send_all([acquire_request(token, mode, **terms) for token in batch])
    return replies


def wait_for_grant(redis, mode, how=protocol.QUEUE, **terms):
    """Ask as a live waiter does, for as long as the answer is to ask again at once."""
    place = 0
    for serial in range(1, 10_000):
        request = acquire_request("nlive.1", mode, how=how, serial=serial, place=place, **terms)
        reply = redis.send(request)
        if type(reply) is int:
            return
        if reply != protocol.AGAIN:
            _, place, look_in = reply
            assert look_in == 0
    raise AssertionError("it was never granted")


def dead_waiters(mode, how=protocol.QUEUE, overdue=False):
    def scene(redis, size, **terms):
        holders = mode if type(mode) is int else 1
        fences = crowd(redis, holders, mode, "nholder", ttl=10 * TTL, **terms)
        redis.set_connected("ndead")
        redis.send(acquire_request("ndead.long", mode, ttl=10 * TTL, **terms))  # keeps the keys
        crowd(redis, size, mode, **terms)
        redis.send(release_request("ndead.long"))
        if overdue:
            redis.set_clock(START + TTL + 1)
        else:
            redis.set_connected("ndead", False)
        redis.send(release_request("nholder.00000000", fences[0]))
        wait_for_grant(redis, mode, how, **terms)
        assert not redis.snapshot().waiters

    return scene


def readers_let_in_together(redis, size, **terms):
    fence = redis.send(acquire_request("nwriter.1", **terms))
    redis.set_connected("nreader")
    crowd(redis, size, "read", "nreader", **terms)
    redis.send(release_request("nwriter.1", fence))
    wait_for_grant(redis, "read", **terms)
    assert len(redis.snapshot().holders) == size + 1


def holders_expire(redis, size, **terms):
    fence = redis.send(acquire_request("nlast.1", "read", ttl=10 * TTL, **terms))
    crowd(redis, size, "read", **terms)
    redis.set_clock(START + TTL + 1)
    assert len(redis.snapshot().holders) == 1
    assert redis.send(extend_request("nlast.1", fence, **terms)) == 10 * TTL
    redis.send(release_request("nlast.1", fence))
    wait_for_grant(redis, "exclusive", **terms)


def holders_expire_with_their_key(redis, size, **terms):
    crowd(redis, size, size, **terms)
    redis.set_clock(START + TTL + 1)
    wait_for_grant(redis, size, permits=size, **terms)


def holders_are_refused_read_and_revoked(redis, size, **terms):
    fences = crowd(redis, size, "read", **terms)
    busy = redis.send(acquire_request("nwriter.1", how=protocol.TRY, **terms))
    assert len(protocol.read_busy(busy)) == 5
    assert [holder.fence for holder in redis.snapshot().holders] == fences
    assert redis.revoke(fences[size // 2]) == 1
    assert redis.revoke() == size
    assert {holder.state for holder in redis.snapshot().holders} == {"revoked"}


def waiters_are_read_renewed_and_swept(redis, size, **terms):
    crowd(redis, size + 1, "exclusive", **terms)
    redis.send(acquire_request("ndead.00000001", serial=2, line_ttl=TTL, **terms))
    assert len(redis.snapshot().waiters) == size
    redis.set_clock(START + TTL + 1)
    while redis.send(protocol.sweep_request(KEYS)) == protocol.AGAIN:
        pass
    assert list(redis.expiries()) == [KEYS.all[2]]


def processes_are_told_of_a_shorter_hold(redis, size, **terms):
    fence = redis.send(acquire_request("nholder.1", **terms))
    redis.set_connected("nbrief")
    redis.send(acquire_request("nbrief.1", ttl=100, **terms))
    redis.send_all([acquire_request(f"n{number}.1", **terms) for number in range(size)])
    redis.send(release_request("nholder.1", fence))
    assert redis.snapshot().holders[0].time_left == 0.1
    redis.set_clock(START + TTL)
    redis.send(acquire_request("nlate.1", **terms))


SCENES = {
    "dead waiters on a lock": dead_waiters("exclusive"),
    "dead waiters on a semaphore": dead_waiters(8),
    "overdue waiters": dead_waiters("exclusive", overdue=True),
    "a single try behind dead waiters": dead_waiters("exclusive", protocol.TRY),
} | {
    scene.__name__.replace("_", " "): scene
    for scene in (
        readers_let_in_together,
        holders_expire,
        holders_expire_with_their_key,
        holders_are_refused_read_and_revoked,
        waiters_are_read_renewed_and_swept,
        processes_are_told_of_a_shorter_hold,
    )
}
