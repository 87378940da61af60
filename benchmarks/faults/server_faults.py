"""Faults of the servers. Only these may open a known hole."""

import time
from contextlib import contextmanager

from benchmarks.rig.servers import HOST, until
from benchmarks.rig.topologies import role

from . import holes
from .client_faults import frozen
from .history import TTL
from .rig import RESTART_GRACE
from .scene import REPLICATED, fault

FAILOVER_TIME = 60


def restart(scene, downtime=lambda: None):
    """Bring the primary back empty, and return when it was started."""
    scene.primary.kill()
    downtime()
    started = time.monotonic()
    scene.primary.start()
    if scene.rig.topology != "quorum":
        scene.open_hole(holes.FORGOTTEN_HOLD, started)
    return started


@fault()
def stop_server(scene):
    with frozen(scene.primary):
        scene.linger()


@fault(("single", "quorum"))
def kill_server(scene):
    restart(scene, scene.linger)


@fault()
def restart_server(scene):
    """The holder is paused meanwhile, so it cannot learn that Redis forgot it."""
    with frozen(scene.rig.workers[scene.holder]):
        restart(scene)
        time.sleep(TTL)


@fault(("quorum",))
def restart_majority(scene):
    with frozen(scene.rig.workers[scene.holder]):
        scene.rig.kill(scene.waiter)
        for server in scene.random.sample(scene.group.servers, 2):
            server.restart()
        scene.rig.hire(scene.waiter)
        time.sleep(TTL)


def restart_with_newcomer(scene, restart_grace):
    with frozen(scene.rig.workers[scene.holder]):
        scene.rig.kill(scene.waiter)
        started = restart(scene)
        newcomer = scene.rig.hire(scene.waiter, restart_grace)
        if restart_grace is None:
            scene.open_hole(holes.NEW_PROCESS, started, newcomer.pid)
        time.sleep(TTL)


@fault(("single", *REPLICATED))
def restart_new_process(scene):
    restart_with_newcomer(scene, None)


@fault(("single", *REPLICATED))
def restart_new_process_with_grace(scene):
    restart_with_newcomer(scene, RESTART_GRACE)


@fault(REPLICATED)
def restart_replica(scene):
    replica = scene.replica()
    replica.kill()
    scene.linger()
    replica.start()


@fault(REPLICATED)
def stop_replica(scene):
    with frozen(scene.replica()):
        time.sleep(scene.random.choice([0.5, 2, 5]))


@contextmanager
def lagging(replica):
    """The replica stays connected, and applies nothing."""
    replica.admin.client_pause(FAILOVER_TIME * 1000, all=False)
    try:
        yield
    finally:
        replica.admin.client_unpause()


@fault(REPLICATED)
def lag_replica(scene):
    with lagging(scene.replica()):
        scene.linger()


def await_promotion(scene, replicas):
    """Wait for the failover, and give it a lease's time with the workers split over both sides."""
    until(lambda: scene.promoted(replicas), FAILOVER_TIME)
    scene.reconnect(scene.waiter)
    time.sleep(1.5 * TTL)


@fault(REPLICATED)
def manual_failover(scene):
    replicas = scene.group.replicas(scene.key)
    scene.group.failover(scene.key, wait=False)
    await_promotion(scene, replicas)


@fault(REPLICATED)
def crash_failover(scene):
    replicas = scene.group.replicas(scene.key)
    scene.primary.kill()
    await_promotion(scene, replicas)
    scene.primary.start()


@fault(REPLICATED)
def stop_failover(scene):
    """The old primary wakes with requests in its buffers, believing that it is still primary."""
    replicas = scene.group.replicas(scene.key)
    with frozen(scene.primary):
        await_promotion(scene, replicas)


@fault(("cluster",))
def lagging_failover(scene):
    replica = scene.replica()
    with frozen(scene.rig.workers[scene.waiter]), lagging(replica):
        time.sleep(TTL)
        scene.group.failover(scene.key, wait=False, mode="TAKEOVER")
    await_promotion(scene, [replica])


@contextmanager
def split_brain(scene, hole, replicas):
    """The hole is open from the promotion until the old primary steps down."""
    unpromoted = time.monotonic()

    def promoted():
        nonlocal unpromoted
        now = time.monotonic()
        if all(role(replica) == "slave" for replica in replicas):
            unpromoted = now
        return scene.promoted(replicas)

    try:
        yield lambda: until(promoted, FAILOVER_TIME)
        until(lambda: role(scene.primary) == "slave", FAILOVER_TIME)
    finally:
        scene.open_hole(hole, unpromoted)


@contextmanager
def partitioned(scene, *servers):
    """Sentinels and replicas hear nothing from these servers; the workers still reach them."""
    for server in servers:
        scene.group.backbone[server].black_hole()
    try:
        yield
    finally:
        for server in servers:
            scene.group.backbone[server].heal()


@fault(("sentinel",))
def isolate_primary(scene):
    replicas = scene.group.replicas()
    with partitioned(scene, scene.primary):
        await_promotion(scene, replicas)


def pick_companion(scene):
    """Return a replica that a partition will leave with the primary, and the other replicas."""
    companion, *others = scene.group.replicas()
    companion.admin.replicaof(HOST, scene.primary.port)  # around the proxy
    until(lambda: scene.primary.acknowledged_by(1 + len(others)))
    return companion, others


@fault(("sentinel",))
def isolate_primary_with_replica(scene):
    """No hole: the other replica is still counted when it is promoted."""
    companion, others = pick_companion(scene)
    with partitioned(scene, scene.primary, companion):
        await_promotion(scene, others)
        time.sleep(2 * TTL)


@fault(("sentinel",))
def cut_off_primary_with_replica(scene):
    """The primary sees the other replica leave before any Sentinel has noticed a thing."""
    companion, others = pick_companion(scene)
    with split_brain(scene, holes.CUT_OFF, others) as promotion:
        with partitioned(scene, scene.primary, companion):
            scene.group.backbone[scene.primary].close_server_side()
            promotion()
            await_promotion(scene, others)


@fault(REPLICATED)
def promote_uncounted_replica(scene):
    replicas, admin = scene.group.replicas(scene.key), scene.primary.admin
    admin.execute_command("ACL", "SETUSER", "default", "-psync", "-sync")
    admin.client_kill_filter(_type="replica")
    time.sleep(2 * TTL)
    with split_brain(scene, holes.UNCOUNTED, replicas) as promotion:
        mode = {"mode": "TAKEOVER"} if scene.rig.topology == "cluster" else {}
        scene.group.failover(scene.key, wait=False, **mode)
        promotion()
        scene.reconnect(scene.waiter)
    admin.execute_command("ACL", "SETUSER", "default", "+@all")
    admin.config_rewrite()  # Sentinel saved the configuration while it had the ban in it


@fault(("cluster",))
def migrate_slot(scene):
    others = [server for server in scene.group.primaries() if server is not scene.primary]
    migration = scene.group.begin_migration(scene.key, scene.random.choice(others))
    scene.linger()
    for key in migration.keys():  # noqa: SIM118
        migration.move_keys(key)
        time.sleep(scene.random.uniform(0, TTL / 3))
    migration.finish()
